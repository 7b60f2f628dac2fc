import os
import sys
from pathlib import Path

import pytest
import torch

import moefuse

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

DEVICES = [device for device in moefuse.available_devices() if device == "cpu" or torch.cuda.is_available()]


def pytest_addoption(parser):
    parser.addoption("--model-config", type=Path, help="Qwen3-30B-A3B's config.json, for the full_size tests")


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=[device for device in DEVICES if device != "cpu"])
def gpu(request):
    with torch.cuda.device(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def python():
    return sys.executable
