"""`moefuse run --check` on a layer of a real model's size: pytest -m full_size --model-config PATH."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import layouts
import moefuse
from support import run_moefuse

pytestmark = pytest.mark.full_size


@pytest.fixture(scope="module")
def checkpoints(request, tmp_path_factory):
    path = request.config.getoption("--model-config")
    if path is None:
        pytest.fail("give Qwen3-30B-A3B's config.json with --model-config")
    folder = tmp_path_factory.mktemp("full_size")
    config = AutoConfig.for_model(**json.loads(path.read_text()) | {"num_hidden_layers": 1})
    with torch.device(moefuse.available_devices()[-1]):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "bf16")
    layouts.rewrite(folder / "bf16", folder / "nvfp4", layouts.modelopt_nvfp4, layouts.EXPERT_LINEARS)
    layouts.announce_modelopt(folder / "nvfp4")
    save_file({"x": torch.randn(64, config.hidden_size).bfloat16()}, folder / "x.safetensors")
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
def test_run_agrees_with_the_oracle(checkpoints, device, format):
    x, y = checkpoints / "x.safetensors", checkpoints / "y.safetensors"
    options = ["--layer", 0, "--input", x, "--output", y, "--device", device, "--check"]
    print(run_moefuse("run", checkpoints / format, *options))
    layer = moefuse.MoE.from_checkpoint(checkpoints / format, 0, device=device)
    assert layer.banks[0].experts.config.format == format
    assert torch.equal(layer(load_file(x, device)["x"]), load_file(y, device)["y"])
