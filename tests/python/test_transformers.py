import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import use_experts_implementation

import layouts
import moefuse
import moefuse.transformers
from families import FAMILIES, VOCABULARY, load_model, moe_blocks, save_model
from support import EXPERTS, HIDDEN, WIDTH, Weights, relative_error, routed_tokens, run_moefuse


@torch.no_grad()
def logits(model):
    ids = torch.randint(VOCABULARY, (4, 48), generator=torch.Generator().manual_seed(0))
    return model(ids.to(model.device), use_cache=False).logits


def typical_error(found, exact):
    """The median over tokens. A near-tie in routing that BF16 decides the other way spoils a token in any library."""
    return ((found.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).median().item()


def assert_as_good_as_transformers(models, folder, device):
    exact = logits(load_model(folder, device))
    own_error = typical_error(logits(load_model(folder, device, torch.bfloat16)), exact)
    for model in models:
        assert typical_error(logits(model), exact) <= 1.5 * own_error


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_of_every_family(tmp_path, device, family):
    save_model(family, tmp_path)
    models = [moefuse.transformers.from_pretrained(tmp_path, device=device, precision="bf16")]
    if family != "llama4_text":  # whose experts do not use transformers' interface
        models.append(load_model(tmp_path, device, torch.bfloat16, "moefuse"))
    assert_as_good_as_transformers(models, tmp_path, device)


@pytest.mark.parametrize(
    ("family", "encode", "pattern", "announce"),
    [
        ("deepseek_v3", layouts.modelopt_nvfp4, layouts.MOST_LINEARS, layouts.announce_modelopt),
        ("qwen2_moe", layouts.deepseek_fp8, layouts.MOST_LINEARS, layouts.announce_fp8),
        (
            "deepseek_v4",
            layouts.deepseek_v4_mxfp4,
            layouts.EXPERT_LINEARS,
            lambda folder: (layouts.announce_fp8(folder), layouts.update_config(folder, expert_dtype="fp4")),
        ),
    ],
    ids=["modelopt", "fp8", "v4"],
)
def test_published_layouts(tmp_path, device, family, encode, pattern, announce):
    quantized, exact = tmp_path / "quantized", tmp_path / "exact"
    layouts.rewrite(save_model(family, tmp_path / "plain"), quantized, encode, pattern, exact)
    announce(quantized)
    model = moefuse.transformers.from_pretrained(quantized, device=device, precision="bf16")
    assert all(block.experts.packed_experts[0].experts.config.format != "bf16" for block in moe_blocks(model).values())
    assert_as_good_as_transformers([model], exact, device)


@pytest.mark.parametrize(("family", "format"), [("gpt_oss", "mxfp4"), ("glm_moe_dsa", "nf3"), ("mixtral", "mxfp4")])
def test_what_the_command_quantized(tmp_path, device, family, format):
    plain, quantized = save_model(family, tmp_path / "plain"), tmp_path / "quantized"
    run_moefuse("quantize", plain, quantized, "--format", format, "--device", "cpu")
    expected = load_model(plain, device, torch.bfloat16)
    for block in moe_blocks(expected).values():
        for weight in (block.experts.gate_up_proj, block.experts.down_proj):
            matrix = weight.mT if block.experts.is_transposed else weight
            matrix.copy_(moefuse.dequantize(moefuse.quantize(matrix, format)))
    expected.save_pretrained(tmp_path / "exact")

    model = moefuse.transformers.from_pretrained(quantized, device=device)
    assert_as_good_as_transformers([model], tmp_path / "exact", device)
    assert model.generate(torch.tensor([[1, 2]], device=device), max_new_tokens=3).shape == (1, 5)


def test_a_missing_tensor_is_an_error_and_not_random_weights(tmp_path):
    shard = save_model("olmoe", tmp_path) / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(shard).items() if "1.self_attn.o_proj" not in name}, shard)
    with pytest.raises(moefuse.CheckpointError, match=r"1\.self_attn\.o_proj"):
        moefuse.transformers.from_pretrained(tmp_path, device="cpu")


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_transformers_fp8_experts(device, format):
    config = AutoConfig.for_model(
        "deepseek_v4", hidden_size=HIDDEN, moe_intermediate_size=WIDTH, n_routed_experts=EXPERTS, swiglu_limit=2.0
    )
    config.expert_dtype, config._experts_implementation = "fp4" if format == "mxfp4" else "fp8", "moefuse"
    dispatching = use_experts_implementation(
        type("Experts", (FP8Experts,), {}), experts_interface=ALL_FP8_EXPERTS_FUNCTIONS
    )
    module = dispatching(config, block_size=(128, 128), scale_fmt="ue8m0" if format == "mxfp4" else "float").to(device)
    gate, up, down = weights = Weights.random(device, format, gain=2)
    for name, parts in {"gate_up_proj": (gate, up), "down_proj": (down,)}.items():
        for suffix, member in (("", "data"), ("_scale_inv", "scales")):
            stored = torch.cat([getattr(part, member).view(torch.uint8) for part in parts], dim=1)
            getattr(module, name + suffix).data.view(torch.uint8).copy_(stored)

    call = routed_tokens(device)
    options = {"activation": moefuse.SwiGLU(limit=2), "precision": "fp8", "power_of_two_scales": format == "mxfp4"}
    assert torch.equal(module(*call), moefuse.Experts(*weights, **options)(*call))


def test_changed_weights_are_packed_again(tmp_path, device):
    model = load_model(save_model("qwen3_moe", tmp_path), "cpu", torch.bfloat16, "moefuse")
    keys = list(model.state_dict())
    logits(model)
    before = logits(model.to(device))
    down = moe_blocks(model)[0].experts.down_proj
    down.neg_()
    assert relative_error(logits(model), before) > 0.1
    down.data.neg_()  # which torch does not track
    moefuse.transformers.prepare(model)
    assert torch.equal(logits(model), before)
    assert list(model.state_dict()) == keys


def test_freeing_the_models_own_weights(tmp_path, device):
    folder = save_model("gpt_oss", tmp_path / "model")
    model = load_model(folder, device, torch.bfloat16)
    moefuse.transformers.prepare(model, keep_weights=False)
    assert not [name for name, _ in model.named_parameters() if "experts" in name]
    assert torch.equal(logits(model), logits(load_model(folder, device, torch.bfloat16, "moefuse")))
    with pytest.raises(RuntimeError, match="not a file format"):
        model.save_pretrained(tmp_path / "saved")


def test_a_model_compiles_as_one_graph(tmp_path, device):
    model = load_model(save_model("qwen3_moe", tmp_path, num_hidden_layers=1), device, torch.bfloat16)
    moefuse.transformers.prepare(model)
    expected = logits(model)
    model.compile(fullgraph=True, backend="aot_eager")
    assert relative_error(logits(model), expected) < 0.01  # compiled models build their attention mask differently


def test_refuses_what_it_would_get_wrong(tmp_path):
    folder = save_model("qwen3_moe", tmp_path, hidden_act="mish")
    with pytest.raises(ValueError, match="Qwen3MoeExperts's activation"):
        logits(load_model(folder, "cpu", torch.bfloat16, "moefuse"))
    with pytest.raises(TypeError, match=r"dtype=torch\.bfloat16"):
        logits(load_model(folder, "cpu", torch.float32, "moefuse"))
    with pytest.raises(ValueError, match="device_map is 'auto'"):
        moefuse.transformers.from_pretrained(folder, device_map="auto")
