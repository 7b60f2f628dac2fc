"""These tests need a host installed: `make test-vllm` and `make test-sglang`."""

import os
from pathlib import Path

import pytest
import torch

from hosted import Recorder
from support_hosts import World

os.environ.update(
    DO_NOT_TRACK="1",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_HOST_IP="127.0.0.1",
    SGLANG_HOST_IP="127.0.0.1",
    CUDA_VISIBLE_DEVICES="",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_PLUGINS="moefuse",
    SGLANG_PLUGINS="moefuse",
)


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="rewrite tests/python/host_calls.json")
    parser.addoption("--rank", type=int, default=0)
    parser.addoption("--ranks", type=int, default=1)
    parser.addoption("--meeting", type=Path, help="the file through which the ranks find each other")


@pytest.fixture(scope="session")
def world(request, tmp_path_factory):
    options = request.config.option
    return World(options.rank, options.ranks, (options.meeting or tmp_path_factory.mktemp("world") / "file").as_uri())


@pytest.fixture
def recorder(request, monkeypatch):
    return Recorder(monkeypatch, request.config.option.record)


@pytest.fixture(autouse=True)
def _seeded_and_eager():
    torch.manual_seed(0)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # the hosts' routers are slow to compile
        yield
