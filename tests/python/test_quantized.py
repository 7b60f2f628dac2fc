import pytest
import torch

import moefuse
from support import relative_error

ERRORS = {"bf16": 0.002, "f16": 0.0003, "fp8": 0.03, "mxfp4": 0.13, "nvfp4": 0.1, "nf3": 0.22}
formats = pytest.mark.parametrize("format", ERRORS)


@formats
def test_round_trip_stays_on_the_device(device, format):
    weights = torch.randn(3, 256, 128, device=device)
    quantized = moefuse.quantize(weights, format)
    values = moefuse.dequantize(quantized)
    assert (quantized.format, quantized.shape, quantized.device) == (format, (3, 256, 128), weights.device)
    assert (values.dtype, values.device) == (torch.float32, weights.device)
    assert 0 < relative_error(values, weights) < ERRORS[format]
    assert torch.equal(moefuse.dequantize(moefuse.quantize(weights.cpu(), format)), values.cpu())


def test_wraps_tensors_in_checkpoint_layout(device):
    data = torch.tensor([0x21, 0xF7] * 4, dtype=torch.uint8, device=device).view(1, 1, 8)
    scales = torch.full((1, 1, 1), 2.0, device=device).to(torch.float8_e4m3fn)
    for spelling in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2):
        quantized = moefuse.Quantized("nvfp4", data.view(spelling), scales, torch.tensor([0.25], device=device))
        assert moefuse.dequantize(quantized).flatten().tolist() == [0.25, 0.5, 3, -3] * 4


def test_a_single_matrix_is_one_expert(device):
    whole = moefuse.quantize(torch.randn(32, 64, device=device), "nvfp4")
    single = moefuse.Quantized("nvfp4", whole.data[0], whole.scales[0], whole.global_scale[0])
    assert single.shape == whole.shape == (1, 32, 64)
    assert torch.equal(moefuse.dequantize(single), moefuse.dequantize(whole))


@formats
def test_slices_are_views_of_the_same_values(device, format):
    whole = moefuse.quantize(torch.randn(3, 256, 384, device=device), format)
    part = whole[1:][-2].narrow(1, 96, 64).narrow(2, 192, 160)
    assert torch.equal(moefuse.dequantize(part), moefuse.dequantize(whole)[1:2, 96:160, 192:352])
    assert part.data.untyped_storage().data_ptr() == whole.data.untyped_storage().data_ptr()


@pytest.mark.parametrize(
    ("order", "gate_rows", "up_rows"),
    [
        ("gate_first", slice(0, 128), slice(128, 256)),
        ("up_first", slice(128, 256), slice(0, 128)),
        ("interleaved", slice(0, 256, 2), slice(1, 256, 2)),
    ],
)
def test_splits_fused_weights(device, order, gate_rows, up_rows):
    plain = torch.randn(2, 256, 128, device=device).bfloat16()
    for fused in (plain, moefuse.quantize(plain, "fp8"), moefuse.quantize(plain, "mxfp4")):
        for half, rows in zip(moefuse.split_gate_up(fused, order), (gate_rows, up_rows), strict=True):
            assert torch.equal(moefuse.dequantize(half), moefuse.dequantize(fused)[:, rows])
    gate_bias, up_bias = moefuse.split_gate_up_bias(plain[..., 1], order)
    assert torch.equal(gate_bias, plain[:, gate_rows, 1])
    assert torch.equal(up_bias, plain[:, up_rows, 1])


def test_swizzled_scales(device):
    plain = moefuse.quantize(torch.randn(2, 256, 128, device=device), "nvfp4")
    tiles = plain.scales.view(torch.uint8).view(2, 2, 4, 32, 2, 4).permute(0, 1, 4, 3, 2, 5).reshape(2, 256, 8)
    swizzled = moefuse.Quantized("nvfp4", plain.data, tiles, plain.global_scale, swizzled=True)
    assert torch.equal(moefuse.dequantize(swizzled), moefuse.dequantize(plain))


def test_nf3_as_codes_with_float_scales(device):
    codes = torch.arange(8, dtype=torch.uint8, device=device).repeat(1, 1, 4)
    quantized = moefuse.Quantized("nf3", codes, torch.full((1, 1, 1), 2.0, device=device), unpacked_codes=True)
    assert moefuse.dequantize(quantized)[0, 0, 4:8].tolist() == [0.255859375, 0.7109375, 1.2109375, 2]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda w: moefuse.quantize(w, "fp3"), ValueError, "format.*fp3.*nvfp4"),
        (lambda w: moefuse.quantize(w, None), TypeError, "format is None"),
        (lambda w: moefuse.quantize(w.tolist(), "fp8"), TypeError, "weights is a list"),
        (lambda w: moefuse.quantize(w.double(), "fp8"), TypeError, "weights is torch.float64"),
        (lambda w: moefuse.quantize(w.to("meta"), "fp8"), ValueError, "weights.*meta"),
        (lambda w: moefuse.quantize(w.to_sparse(), "fp8"), ValueError, "weights.*sparse"),
        (lambda w: moefuse.quantize(w, "fp8", block=128), TypeError, "block is 128"),
        (lambda w: moefuse.quantize(w[..., :24], "mxfp4"), ValueError, "24"),
        (lambda w: moefuse.dequantize(moefuse.Quantized("nvfp4", w.byte())), ValueError, "scales"),
        (lambda w: moefuse.Quantized("mxfp4", w.byte(), w[..., :3].byte()), ValueError, "scales"),
        (lambda w: moefuse.split_gate_up(w.bfloat16(), "w13"), ValueError, "order.*w13.*gate_first"),
        (lambda w: moefuse.quantize(w, "nf3").narrow(2, 8, 32), ValueError, "multiples of 32"),
        (lambda w: moefuse.quantize(w, "nf3")[::2], ValueError, "step 2"),
        (lambda w: moefuse.quantize(w, "nf3")[2], IndexError, "range"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.randn(2, 32, 64))
