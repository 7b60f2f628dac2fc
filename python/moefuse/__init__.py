"""Mixture-of-Experts layers on the weights that models ship with."""

from moefuse._native import CheckpointError, DeviceError, __version__, available_devices
from moefuse.activations import Activation, GeGLU, ReLU2, SiTU, SwiGLU, SwiGLUStep
from moefuse.config import ExpertsConfig, RouterConfig
from moefuse.experts import Bank, Banks, Experts
from moefuse.moe import MoE
from moefuse.quantized import Quantized, dequantize, quantize, split_gate_up, split_gate_up_bias
from moefuse.router import Router

__all__ = [
    "Activation",
    "Bank",
    "Banks",
    "CheckpointError",
    "DeviceError",
    "Experts",
    "ExpertsConfig",
    "GeGLU",
    "MoE",
    "Quantized",
    "ReLU2",
    "Router",
    "RouterConfig",
    "SiTU",
    "SwiGLU",
    "SwiGLUStep",
    "__version__",
    "available_devices",
    "dequantize",
    "quantize",
    "split_gate_up",
    "split_gate_up_bias",
]
