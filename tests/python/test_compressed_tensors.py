"""Checkpoints written by the compressed-tensors package, and read by it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import moefuse
from families import HIDDEN, save_model
from support import run_moefuse

quantization = pytest.importorskip("compressed_tensors.quantization")
compressors = pytest.importorskip("compressed_tensors.compressors")
helpers = pytest.importorskip("compressed_tensors.quantization.utils")

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def modules_of(folder, dtype):
    """The checkpoint as a tree of plain modules, with an nn.Linear for each matrix."""
    root = nn.Module()
    for name, tensor in load_file(folder / "model.safetensors").items():
        *path, leaf, kind = name.split(".")
        parent = root
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.add_module(leaf, nn.Linear(*tensor.shape[::-1], bias=False) if tensor.dim() == 2 else nn.Module())
        setattr(getattr(parent, leaf), kind, nn.Parameter(tensor.to(dtype), requires_grad=False))
    return root


def expert_linears(root):
    experts = root.get_submodule("model.layers.0.mlp.experts")
    return [[experts.get_submodule(f"{expert}.{name}") for expert in range(8)] for name in PROJECTIONS]


def calibrate(linear):
    """The smallest and largest weight of each group decide its scale."""
    scheme, weight = linear.quantization_scheme.weights, linear.weight.float()
    rows, cols = linear.weight_scale.shape
    groups = weight.view(rows, -1, cols, weight.shape[1] // cols)
    global_scale = getattr(linear, "weight_global_scale", None)
    if global_scale is not None:
        global_scale.data.copy_(helpers.generate_gparam(weight.min(), weight.max()))
    scale, _ = helpers.calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), scheme, global_scale=global_scale)
    linear.weight_scale.data.copy_(scale)
    if hasattr(linear, "input_global_scale"):
        linear.input_global_scale.data.fill_(500)


@pytest.mark.parametrize(
    ("preset", "format", "block"),
    [
        ("NVFP4", "nvfp4", (128, 128)),
        ("NVFP4A16", "nvfp4", (128, 128)),
        ("MXFP4A16", "mxfp4", (128, 128)),
        ("FP8_BLOCK", "fp8", (128, 128)),
        ("FP8_DYNAMIC", "fp8", (1, 0)),
    ],
)
def test_what_it_writes_loads_exactly(tmp_path, device, preset, format, block):
    plain, written = save_model("qwen3_moe", tmp_path / "plain", num_hidden_layers=1), tmp_path / "written"
    root = modules_of(plain, torch.bfloat16)
    scheme = quantization.preset_name_to_scheme(preset, [r"re:.*experts\.\d+\.\w+_proj$"])
    quantization.apply_quantization_config(root, quantization.QuantizationConfig(config_groups={"experts": scheme}))
    for linear in sum(expert_linears(root), []):  # noqa: RUF017
        calibrate(linear)
    compressor = compressors.ModelCompressor.from_pretrained_model(root)
    compressor.compress_model(root)
    shutil.copytree(plain, written)
    save_file(root.state_dict(), written / "model.safetensors")
    compressor.update_config(written)

    def stored(linears):
        def stack(*names):
            name = next((name for name in names if hasattr(linears[0], name)), None)
            return name and torch.stack([getattr(linear, name).data for linear in linears])

        divisor = stack("weight_global_scale")
        global_scale = None if divisor is None else 1 / divisor.flatten()
        return moefuse.Quantized(
            format, stack("weight_packed", "weight"), stack("weight_scale"), global_scale, block=block
        )

    weights = [stored(linears) for linears in expert_linears(root)]
    loaded = moefuse.MoE.from_checkpoint(written, 0, device=device, precision="bf16").banks[0].experts
    call = (
        torch.randn(8, HIDDEN).bfloat16().to(device),
        torch.arange(8)[:, None].to(device),
        torch.ones(8, 1).to(device),
    )
    assert torch.equal(loaded(*call), moefuse.Experts(*weights, precision="bf16", device=device)(*call))
    compressor.decompress_model(root)
    assert_same_weights(weights, root)


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "mxfp4"])
def test_it_reads_what_the_command_writes(tmp_path, format):
    plain, written = save_model("qwen3_moe", tmp_path / "plain", num_hidden_layers=1), tmp_path / "written"
    run_moefuse("quantize", plain, written, "--format", format, "--device", "cpu")
    root = modules_of(plain, torch.bfloat16)
    gate, up, down = (torch.stack([linear.weight for linear in linears]) for linears in expert_linears(root))
    expected = [*moefuse.split_gate_up(moefuse.quantize(torch.cat([gate, up], 1), format), "gate_first")]
    expected.append(moefuse.quantize(down, format))

    settings = json.loads((written / "config.json").read_text())["quantization_config"]
    config = quantization.QuantizationConfig.model_validate(settings)
    quantization.apply_quantization_config(root, config)
    compressor = compressors.ModelCompressor(quantization_config=config)
    compressor.compress_model(root)
    root.load_state_dict(load_file(written / "model.safetensors"), strict=True, assign=True)
    compressor.decompress_model(root)
    assert_same_weights(expected, root)


def assert_same_weights(weights, root):
    """compressed-tensors decompresses in BF16, rounding the scale and then the product."""
    for ours, linears in zip(weights, expert_linears(root), strict=True):
        theirs = torch.stack([linear.weight for linear in linears]).float()
        torch.testing.assert_close(theirs, moefuse.dequantize(ours), rtol=2**-7, atol=0)
