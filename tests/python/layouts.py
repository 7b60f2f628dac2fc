"""Rewrites a BF16 checkpoint in published layouts, and beside it the same weights dequantized."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

import moefuse

EXPERT_LINEARS = r"\.experts\.\d+\.\w+\.weight$"
MOST_LINEARS = rf"{EXPERT_LINEARS}|(shared_experts?|self_attn|attn)\.(\w+_proj|w[123])\.weight$"


def modelopt_nvfp4(weight):
    q = moefuse.quantize(weight, "nvfp4")
    parts = {"weight": q.data[0], "weight_scale": q.scales[0], "weight_scale_2": q.global_scale[0]}
    return q, parts | {"input_scale": torch.tensor(0.002)}


def deepseek_fp8(weight):
    q = moefuse.quantize(weight, "fp8")
    return q, {"weight": q.data[0], "weight_scale_inv": q.scales[0]}


def deepseek_v4_mxfp4(weight):
    q = moefuse.quantize(weight, "mxfp4")
    return q, {"weight": q.data[0].view(torch.int8), "scale": q.scales[0].view(torch.float8_e8m0fnu)}


def rewrite(source, target, encode, pattern, dequantized=None):
    """Encodes the tensors whose names match. The caller adds the settings that announce the layout."""
    encoded, exact = {}, {}
    for shard in source.glob("*.safetensors"):
        for name, tensor in load_file(shard).items():
            if re.search(pattern, name):
                quantized, parts = encode(tensor)
                encoded |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
                exact[name] = moefuse.dequantize(quantized)[0] if dequantized else None
            else:
                encoded[name] = exact[name] = tensor
    for folder, tensors in ((target, encoded), (dequantized, exact)):
        if folder:
            shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
            save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def update_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def announce_modelopt(folder):
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))


def announce_fp8(folder, **settings):
    common = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    update_config(folder, quantization_config=common | settings)
