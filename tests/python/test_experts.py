import pytest
import torch
from torch.nn.functional import gelu, silu

import moefuse
from support import EXPERTS, HIDDEN, TOKENS, TOP_K, WIDTH, Weights, assert_within_contract, routed_tokens

BOUNDS = {"bf16": 0.0035, "f16": 0.0035, "fp8": 0.048, "mxfp8": 0.048, "nvfp4": 0.2}
CASES = "bf16:bf16 f16:f16 fp8:fp8 fp8:bf16 mxfp4:bf16 mxfp4:fp8 mxfp4:mxfp8 nvfp4:bf16 nvfp4:nvfp4 nf3:bf16".split()  # noqa: SIM905


@pytest.fixture
def weights(device):
    return Weights.random(device, "nvfp4")


@pytest.fixture
def experts(weights):
    return moefuse.Experts(*weights)


@pytest.fixture
def call(device):
    return routed_tokens(device)


@pytest.mark.parametrize("case", CASES)
def test_every_format_and_precision(device, case):
    format, precision = case.split(":")
    weights = Weights.random(device, format)
    x, ids, routing = routed_tokens(device, dtype=torch.float16 if format == "f16" else torch.bfloat16)
    y = moefuse.Experts(*weights, precision=precision)(x, ids, routing)
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert_within_contract(y, weights.reference(x, ids, routing), BOUNDS[precision])


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        (moefuse.SwiGLU(limit=2.0), lambda g, u: silu(g.clamp(max=2)) * u.clamp(-2, 2)),
        (moefuse.SwiGLU(alpha=1.702, beta=1), lambda g, u: g * torch.sigmoid(1.702 * g) * (u + 1)),
        (moefuse.SwiGLUStep(limit=1), lambda g, u: silu(g).clamp(max=1) * u.clamp(-1, 1)),
        (moefuse.GeGLU(), lambda g, u: gelu(g) * u),
        (moefuse.GeGLU(approximate="tanh"), lambda g, u: gelu(g, approximate="tanh") * u),
        (moefuse.SiTU(alpha=4, beta=2), lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 2 * (u / 2).tanh()),
    ],
)
def test_activations(device, call, activation, formula):
    weights = Weights.random(device, gain=2)
    experts = moefuse.Experts(*weights, activation=activation)
    assert experts.config.activation == activation
    assert_within_contract(experts(*call), weights.reference(*call, activation=formula))


def test_without_a_gate(weights, call):
    weights.gate = None
    expected = weights.reference(*call, activation=lambda _, u: u.relu().square())
    assert_within_contract(moefuse.Experts(*weights)(*call), expected)


def test_plain_transposed_parameters(device, call):
    weights = Weights.random(device)
    plain = [torch.nn.Parameter(part.data.mT.contiguous()).mT for part in weights]
    assert torch.equal(moefuse.Experts(*plain)(*call), moefuse.Experts(*weights)(*call))


def test_biases_and_limits_per_expert(device, weights, call):
    sizes = {"gate_bias": WIDTH, "up_bias": WIDTH, "down_bias": HIDDEN}
    biases = {name: torch.randn(EXPERTS, size, device=device).bfloat16() for name, size in sizes.items()}
    limit = torch.linspace(0.5, 3, EXPERTS, device=device)[:, None]

    def formula(g, u):
        return silu(g.minimum(limit)) * u.clamp(-limit, limit)

    y = moefuse.Experts(*weights, **biases, limit=limit[:, 0])(*call)
    assert_within_contract(y, weights.reference(*call, activation=formula, **biases))


def test_routing_weights_on_the_input(weights, call):
    x, ids, routing = call[0], call[1][:, :1], call[2][:, :1]
    y = moefuse.Experts(*weights, weights_on_input=True)(x, ids, routing)
    assert_within_contract(y, weights.reference(x * routing, ids, torch.ones_like(routing)))


def test_calibrated_nvfp4_scales(device, weights, call):
    scales = {"input_scale": 6 / 2688, "down_input_scale": torch.full((EXPERTS,), 20 / 2688, device=device)}
    calibrated = moefuse.Experts(*weights, precision="nvfp4", **scales)(*call)
    assert_within_contract(calibrated, weights.reference(*call), BOUNDS["nvfp4"])
    assert not torch.equal(calibrated, moefuse.Experts(*weights, precision="nvfp4")(*call))


def test_fp8_shards_that_cut_a_block_sum_to_the_whole(device, call):
    whole = Weights.random(device, "fp8", width=384)
    total = 0
    for first in (0, 192):
        shard = [part.narrow(axis, first, 192) for part, axis in zip(whole, (1, 1, 2), strict=True)]
        experts = moefuse.Experts(*shard, precision="bf16")
        assert experts.config.block_offset == first % 128
        total += experts(*call, out_dtype=torch.float32)
    assert_within_contract(total, whole.reference(*call))


def test_fp8_per_channel(device, call):
    weights = Weights.random(device, "fp8", block=(1, 0))
    assert_within_contract(moefuse.Experts(*weights, precision="bf16")(*call), weights.reference(*call))


@pytest.mark.parametrize(("format", "precision", "group"), [("fp8", "fp8", 128), ("mxfp4", "mxfp8", 32)])
def test_input_that_is_already_quantized(device, call, format, precision, group):
    weights = Weights.random(device, format)
    experts = moefuse.Experts(*weights, precision=precision)
    x = call[0].to(torch.float8_e4m3fn)
    scales = torch.randint(-1, 2, (HIDDEN // group, TOKENS), device=device).float().exp2().T
    stored = scales if precision == "fp8" else scales.to(torch.float8_e8m0fnu)
    expected = weights.reference(x.float() * scales.repeat_interleave(group, dim=1), *call[1:])
    assert_within_contract(experts(x, *call[1:], x_scales=stored), expected, BOUNDS[precision])


def test_forms_of_the_routes_and_the_input(experts, call):
    x, ids, routing = call[0], call[1], call[2].bfloat16()
    expected = experts(x, ids, routing.float())
    assert torch.equal(experts(x, ids.int(), routing), expected)
    assert torch.equal(experts(x, ids.int() << 16 | routing.view(torch.int16).int()), expected)
    assert torch.equal(experts(torch.cat([x, x], dim=1)[:, HIDDEN:], ids.T.contiguous().T, routing), expected)


def test_weights_padded_beyond_the_input(device):
    weights = Weights.random(device, hidden=192)
    call = routed_tokens(device, hidden=192)
    pads = [(0, 64), (0, 64), (0, 0, 0, 64)]
    padded = [torch.nn.functional.pad(part.data, pad) for part, pad in zip(weights, pads, strict=True)]
    assert_within_contract(moefuse.Experts(*padded)(*call), weights.reference(*call))


def test_placement(device, weights, experts):
    x, ids, routing = routed_tokens(device, experts=16)
    expected = weights.reference(x, ids - 4, routing)
    assert_within_contract(experts(x, ids, routing, first_expert=4), expected)
    expert_map = torch.tensor([-1] * 4 + list(range(EXPERTS)) + [-1] * 6, dtype=torch.int32, device=device)
    assert_within_contract(experts(x, ids, routing, expert_map=expert_map), expected)


def test_scale_add_and_outputs(device, weights, experts, call):
    add = torch.randn(TOKENS, HIDDEN, device=device).bfloat16()
    exact = experts(*call, scale=2.5, add=add, out_dtype=torch.float32)
    assert exact.dtype == torch.float32
    assert_within_contract(exact, 2.5 * weights.reference(*call) + add)
    over_add, over_x = add.clone(), call[0].clone()
    assert experts(*call, scale=2.5, add=over_add, out=over_add) is over_add
    experts(over_x, *call[1:], scale=2.5, add=add, out=over_x)
    assert torch.equal(over_add, exact.bfloat16())
    assert torch.equal(over_x, exact.bfloat16())


def test_dirty_workspace_and_a_budget_of_one(device, weights, experts, call):
    workspace = torch.full((experts.workspace_bytes(TOKENS, TOP_K),), 0xFF, dtype=torch.uint8, device=device)
    assert torch.equal(experts(*call, workspace=workspace), experts(*call))
    assert_within_contract(experts(*call, max_sms=1), weights.reference(*call))


def test_no_tokens(experts, call):
    assert experts(*(tensor[:0] for tensor in call)).shape == (0, HIDDEN)


def test_batch_invariant(device, weights):
    experts = moefuse.Experts(*weights, batch_invariant=True)
    call = routed_tokens(device, 300)
    assert torch.equal(experts(*(tensor[7:8] for tensor in call)), experts(*call)[7:8])


def test_rows_of_packed_move_with_their_experts(experts, call):
    x, ids, routing = call
    expected = experts(*call)
    assert (experts.packed.dtype, experts.packed.shape) == (
        torch.uint8,
        (EXPERTS, experts.config.packed_bytes(x.device)),
    )
    experts.packed = experts.packed.flip(0)
    assert torch.equal(experts(x, EXPERTS - 1 - ids, routing), expected)


def test_load_expert_into_the_callers_storage(device, weights, experts, call):
    config = moefuse.ExpertsConfig("nvfp4", EXPERTS, HIDDEN, WIDTH)
    storage = torch.empty(EXPERTS, config.packed_bytes(device), dtype=torch.uint8, device=device)
    filled = moefuse.Experts.from_config(config, packed=storage)
    for expert in range(EXPERTS):
        filled.load_expert(expert, *(part[expert].to("cpu") for part in weights))
    assert filled.packed is storage
    assert torch.equal(filled(*call), experts(*call))
    assert moefuse.Experts(*weights, packed=storage).packed is storage


def test_an_empty_bank_gives_zeros(device, call):
    for format in ("bf16", "fp8", "mxfp4", "nvfp4", "nf3"):
        config = moefuse.ExpertsConfig(format, EXPERTS, HIDDEN, WIDTH)
        assert not moefuse.Experts.from_config(config, device=device)(*call).any()


def test_refused_weights_leave_the_bank_as_it_was(device):
    weights = Weights.random(device)
    experts = moefuse.Experts(*weights)
    before = experts.packed.clone()
    gate, up, down = (part.data[0].clone() for part in weights)
    down[3, 5] = torch.nan
    with pytest.raises(ValueError, match="down"):
        experts.load_expert(1, gate, up, down)
    assert torch.equal(experts.packed, before)


def test_grouped_rows(device, weights, experts):
    counts = torch.tensor([5, 0, 16, 1, 9, 3], dtype=torch.int32, device=device)
    x = torch.randn(EXPERTS, 16, HIDDEN, device=device).bfloat16()
    live = torch.arange(16, device=device) < counts[:, None]
    expected = torch.stack([weights.rows(x[expert])[:, expert] for expert in range(EXPERTS)])
    x[~live] = torch.nan
    masked = experts.forward_grouped(x, counts, out=torch.zeros_like(x))
    assert_within_contract(masked, expected * live[..., None])

    starts = torch.arange(EXPERTS, dtype=torch.int32, device=device) * 16
    workspace = x.new_empty(experts.grouped_workspace_bytes(EXPERTS * 16), dtype=torch.uint8)
    flat = experts.forward_grouped(x.flatten(0, 1), counts, starts, workspace=workspace)
    assert torch.equal(flat[live.flatten()], masked[live])


def test_several_banks(device):
    parts = [Weights.random(device, "nvfp4"), Weights.random(device, "nf3"), Weights.random(device, experts=1)]
    kept, small, shared = (moefuse.Experts(*part) for part in parts)
    banks = moefuse.Banks([kept, moefuse.Bank(small, first_expert=EXPERTS), moefuse.Bank(shared, shared=True)])
    x, ids, routing = routed_tokens(device, experts=2 * EXPERTS)
    gate = torch.rand(TOKENS, device=device)
    routed = parts[0].reference(x, ids, routing) + parts[1].reference(x, ids - EXPERTS, routing)
    expected = 2 * routed + gate[:, None] * parts[2].rows(x)[:, 0]
    assert_within_contract(banks(x, ids, routing, scale=2, shared_weights=gate), expected)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda x: {"x": x.float()}, TypeError, "x.*F32|x.*f32"),
        (lambda x: {"x": x.tolist()}, TypeError, "x is a list"),
        (lambda x: {"ids": None}, TypeError, "ids is a NoneType"),
        (lambda x: {"ids": x[:, 0].int()}, ValueError, "ids"),
        (lambda x: {"ids": x[:, :40].int(), "weights": x[:, :40]}, ValueError, "32"),
        (lambda x: {"weights": x[:, :2]}, ValueError, "weights"),
        (lambda x: {"weights": x[:, :TOP_K].double()}, TypeError, "weights is torch.float64"),
        (lambda x: {"out": x[1:].clone()}, ValueError, "out"),
        (lambda x: {"out": x.clone(), "out_dtype": torch.float32}, TypeError, "out_dtype"),
        (lambda x: {"x": (both := x.repeat(2, 1))[:TOKENS], "out": both[1 : TOKENS + 1]}, ValueError, "overlap"),
        (lambda x: {"workspace": x.new_empty(16, dtype=torch.uint8)}, ValueError, "workspace"),
        (lambda x: {"first_expert": "4"}, TypeError, "first_expert is '4'"),
        (lambda x: {"scale": None}, TypeError, "scale is None"),
        (lambda x: {"stream": 0}, TypeError, "stream is a int"),
    ],
)
def test_a_bad_call_is_named_and_the_next_one_works(experts, call, change, error, words):
    arguments = dict(zip(("x", "ids", "weights"), call, strict=True))
    expected = experts(**arguments)
    with pytest.raises(error, match=words):
        experts(**arguments | change(call[0]))
    assert torch.equal(experts(**arguments), expected)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"precision": "fp8"}, ValueError, "fp8"),
        ({"precision": "int8"}, ValueError, "precision.*int8"),
        ({"activation": "silu"}, TypeError, "activation is 'silu'"),
        ({"activation": moefuse.ReLU2()}, ValueError, "gate"),
        ({"bias": 1}, TypeError, "'bias'"),
        ({"batch_invariant": "yes"}, TypeError, "batch_invariant"),
        ({"packed": torch.empty(EXPERTS, 64, dtype=torch.uint8)}, ValueError, "packed"),
        ({"device": "cuda:99"}, moefuse.DeviceError, "cuda:99.*cpu"),
    ],
)
def test_a_bad_bank_is_refused_when_built(options, error, words):
    with pytest.raises(error, match=words):
        moefuse.Experts(*Weights.random("cpu", "nvfp4"), **options)


def test_says_why_a_configuration_is_unsupported():
    assert moefuse.ExpertsConfig("nf3", 2048, 128, 128).why_unsupported() is None
    assert "2048" in moefuse.ExpertsConfig("nf3", 2049, 128, 128).why_unsupported()
