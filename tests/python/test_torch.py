"""The modules as torch sees them: graphs, compilation, streams, autograd, casts and copies."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load, save

import moefuse
from support import EXPERTS, HIDDEN, TOKENS, TOP_K, WIDTH, Weights, random_moe, routed_tokens


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def tokens(device, count=TOKENS):
    return routed_tokens(device, count)[0]


def test_compiles_as_one_graph_for_any_number_of_tokens(device):
    layer = random_moe(device)
    experts = layer.banks[0].experts
    counts = torch.ones(EXPERTS, dtype=torch.int32, device=device)
    starts = torch.arange(EXPERTS, dtype=torch.int32, device=device)

    def everything(x, logits):
        ids, weights = layer.router(logits)
        y = experts(layer(x[None])[0], ids, weights, scale=2.0, add=x)
        return layer.banks(y, ids, weights), experts.forward_grouped(x, counts, starts)[:EXPERTS]

    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    for count in (8, 19, 33):
        inputs = (tokens(device, count), torch.randn(count, EXPERTS, device=device))
        with torch.compiler.set_stance("fail_on_recompile" if count == 33 else "default"):
            assert all(map(torch.equal, compiled(*inputs), everything(*inputs)))


def test_compiles_with_inductor_and_writes_in_place(device):
    layer = random_moe(device)
    x = tokens(device)
    expected = layer(layer(x))
    out, workspace = torch.empty_like(x), x.new_empty(layer.workspace_bytes(TOKENS), dtype=torch.uint8)
    torch.compile(lambda: layer(layer(x), out=out, workspace=workspace), fullgraph=True)()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_pass_raises(device, compiled):
    layer = random_moe(device)
    x, ids, weights = routed_tokens(device)
    calls = {
        lambda x: layer(x) + x: x,
        lambda weights: layer.banks[0].experts(x, ids, weights): weights,
        lambda logits: layer.router(logits)[1]: x[:, :EXPERTS],
    }
    for function, source in calls.items():
        run = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
        y = run(source.clone().requires_grad_())
        assert torch.equal(y, function(source))
        with pytest.raises(RuntimeError, match="no backward pass"):
            y.sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "register",
    [
        torch.nn.Module.register_forward_hook,
        torch.nn.Module.register_forward_pre_hook,
        lambda _, hook: torch.nn.modules.module.register_module_forward_hook(hook),
    ],
)
def test_hooks_run(device, register, compiled):
    experts, call, seen = moefuse.Experts(*Weights.random(device)), routed_tokens(device), []
    expected = experts(*call)
    run = torch.compile(lambda: experts(*call), fullgraph=True, backend="eager") if compiled else lambda: experts(*call)
    with register(experts, lambda module, *_: seen.append(module)):
        assert torch.equal(run(), expected)
    assert seen == [experts]


def test_a_bank_compiles_as_a_module(device):
    experts, call, graphs = moefuse.Experts(*Weights.random(device)), routed_tokens(device), []
    expected = experts(*call)
    assert torch.equal(torch.compile(experts, fullgraph=True, backend="eager")(*call), expected)
    experts.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(experts(*call), expected)
    assert len(graphs) == 1


def test_packed_may_be_a_parameter(device):
    experts, call = moefuse.Experts(*Weights.random(device)), routed_tokens(device)
    expected = experts(*call)
    experts.packed = torch.nn.Parameter(experts.packed.clone(), requires_grad=False)
    assert torch.equal(experts(*call), expected)


def test_inference_mode(device):
    with torch.inference_mode():
        layer, x = random_moe(device), tokens(device)
        inside = layer(x)
    assert torch.equal(layer(x), inside)


def test_casts_change_nothing(device):
    layer, x = random_moe(device), tokens(device)
    expected, bias = layer(x), layer.router.bias.clone()
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        torch.nn.Sequential(layer).to(device, dtype).type(dtype)
        assert torch.equal(layer.router.bias, bias)
        assert torch.equal(layer(x), expected)


def test_refuses_another_kind_of_device_and_moves_nothing(device):
    layer = random_moe(device)
    with pytest.raises(ValueError, match="cannot move to meta"):
        layer.to("meta")
    assert {str(tensor.device) for tensor in layer.buffers()} == {device}
    assert layer.router.to("meta").bias.is_meta


def test_copies_are_independent(device):
    layer, x = random_moe(device), tokens(device)
    expected = layer(x)
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    layer.banks[0].experts.packed.zero_()
    assert all(torch.equal(other(x), expected) for other in copies)


def test_state_dicts_load_only_into_the_same_layout(device):
    source, target, other = random_moe(device), random_moe(device), random_moe(device, "nf3")
    state = load(save(source.state_dict()))
    target.load_state_dict(state)
    x = tokens(device)
    assert torch.equal(target(x), source(x))

    experts = other.banks[0].experts
    before = experts.packed.clone()
    with pytest.raises(ValueError, match=r"packed as .*nvfp4.*takes .*nf3"):
        other.load_state_dict(state)
    with pytest.raises(ValueError, match="without _extra_state"):
        experts.load_state_dict({"packed": torch.zeros_like(before)}, strict=False)
    assert torch.equal(experts.packed, before)


def test_a_state_dict_fills_an_empty_bank_however_its_configuration_is_spelled(device):
    source = moefuse.Experts(*Weights.random(device, "fp8"), activation=moefuse.SwiGLU(limit=7.0), precision="fp8")
    config = moefuse.ExpertsConfig("fp8", EXPERTS, HIDDEN, WIDTH, activation=moefuse.SwiGLU(limit=7))
    target = moefuse.Experts.from_config(config, device=device)
    target.load_state_dict(source.state_dict())
    assert target.config == source.config
    assert torch.equal(target.packed, source.packed)


def test_a_graph_replays_with_new_tokens_and_new_weights(gpu):
    layer, x = random_moe(gpu), tokens(gpu)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(layer(x))
    layer(tokens(gpu, 3000))  # a larger call must not take the graph's workspace away
    x.copy_(tokens(gpu))
    layer.banks[0].experts.load_expert(0, *Weights.random(gpu, "nvfp4"))
    graph.replay()
    assert torch.equal(y, layer(layer(x)))


@pytest.mark.parametrize("named", [False, True])
def test_runs_in_the_order_of_its_stream(gpu, named):
    layer, source = random_moe(gpu), tokens(gpu)
    expected, x = layer(source), torch.zeros_like(source)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x.copy_(source)
        y = None if named else layer(x)
    y = layer(x, stream=stream) if named else y
    stream.synchronize()
    assert torch.equal(y, expected)


def test_memory_is_torchs_and_a_call_needs_none_of_its_own(gpu):
    weights, call = Weights.random(gpu, "nvfp4"), routed_tokens(gpu)
    before = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
    experts = moefuse.Experts(*weights)
    assert torch.cuda.memory_stats()["allocated_bytes.all.allocated"] - before >= experts.packed.nbytes

    out, workspace = torch.empty_like(call[0]), experts.packed.new_empty(experts.workspace_bytes(TOKENS, TOP_K))
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    experts(*call, out=out, workspace=workspace)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


def test_tensors_on_the_wrong_device(gpu):
    experts = moefuse.Experts(*Weights.random("cpu"), device=gpu)
    x, ids, weights = routed_tokens(gpu)
    with pytest.raises(ValueError, match=r"ids.*cpu"):
        experts(x, ids.cpu(), weights)
    with pytest.raises(ValueError, match="cannot move to cpu"):
        experts.cpu()
    assert experts(x, ids, weights).isfinite().all()
    experts.packed = experts.packed.cpu()
    with pytest.raises(ValueError, match="packed for cuda"):
        experts(x.cpu(), ids.cpu(), weights.cpu())


def test_running_out_of_memory_is_torchs_error(gpu):
    layer, x = random_moe(gpu), torch.zeros(400_000, HIDDEN, dtype=torch.bfloat16, device=gpu)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(gpu).total_memory
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="workspace"):
            layer(x, out=x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert layer(tokens(gpu)).isfinite().all()
