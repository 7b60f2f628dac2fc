import pytest
import torch
from torch.nn.functional import softplus

import moefuse
from support import EXPERTS, HIDDEN, TOKENS, TOP_K, Weights, assert_within_contract, random_moe


def dense(ids, weights, experts):
    """Routes as [..., E], which forgets the order of the slots."""
    return weights.new_zeros(*ids.shape[:-1], experts).scatter_add(-1, ids.long(), weights)


@pytest.mark.parametrize(
    ("scoring", "score"),
    [("softmax", lambda z: z.softmax(-1)), ("sigmoid", torch.sigmoid), ("sqrt_softplus", lambda z: softplus(z).sqrt())],
)
def test_scorings(device, scoring, score):
    logits = torch.randn(2, 9, 64, device=device)
    ids, weights = moefuse.Router(4, scoring, normalize=False)(logits)
    assert (ids.dtype, weights.dtype, ids.shape) == (torch.int32, torch.float32, (2, 9, 4))
    top, chosen = score(logits).topk(4)
    torch.testing.assert_close(dense(ids, weights, 64), dense(chosen, top, 64))


def test_groups_bias_and_scales(device):
    logits, bias, expert_scale = (torch.randn(size, device=device) for size in [(30, 64), (64,), (64,)])
    options = {"groups": 8, "top_groups": 4, "normalize": True, "scale": 2.5, "expert_scale": expert_scale}
    ids, weights = moefuse.Router(top_k=8, scoring="sigmoid", bias=bias, **options)(logits)

    biased = (logits.sigmoid() + bias).view(30, 8, 8)
    losers = biased.topk(2).values.sum(2).topk(4, largest=False).indices
    chosen = biased.scatter(1, losers[..., None].expand(-1, -1, 8), -torch.inf).flatten(1).topk(8).indices
    top = logits.sigmoid().gather(1, chosen)
    expected = 2.5 * top / top.sum(1, keepdim=True) * expert_scale[chosen]
    torch.testing.assert_close(dense(ids, weights, 64), dense(chosen, expected, 64))


def test_hash_table(device):
    table, token_ids = torch.randint(16, (50, 3), device=device), torch.randint(50, (2, 5), device=device)
    router = moefuse.Router(3, "sqrt_softplus", hash_table=table)
    logits = torch.randn(2, 5, 16, device=device)
    assert torch.equal(router(logits, token_ids)[0].long(), table[token_ids])
    with pytest.raises(ValueError, match="token_ids"):
        router(logits)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"top_k": 33}, ValueError, "top_k.*32"),
        ({"top_k": 2.5}, TypeError, "top_k is 2.5"),
        ({"top_k": 2, "scoring": "relu"}, ValueError, "scoring.*relu"),
        ({"top_k": 2, "bias": [0.0]}, TypeError, "bias is a list"),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        moefuse.Router(**options)


def test_a_layer_from_its_parts(device):
    routed, shared = Weights.random(device, "mxfp4"), Weights.random(device, experts=1)
    projection, gate = ((torch.randn(rows, HIDDEN) / 16).to(device, torch.bfloat16) for rows in (EXPERTS, 1))
    bias = torch.randn(EXPERTS, device=device)
    banks = [moefuse.Experts(*routed), moefuse.Bank(moefuse.Experts(*shared), shared=True)]
    layer = moefuse.MoE(projection, moefuse.Router(TOP_K), banks, projection_bias=bias, shared_gate=gate)

    x = torch.randn(TOKENS, HIDDEN, device=device).bfloat16()
    top, ids = (x.double() @ projection.double().T + bias).topk(TOP_K)
    expected = routed.reference(x, ids, top.softmax(1))
    expected += (x.double() @ gate.double().T).sigmoid() * shared.rows(x)[:, 0]
    assert_within_contract(layer(x), expected)


def test_a_layer_takes_any_leading_dimensions(device):
    layer = random_moe(device)
    x = torch.randn(4, 5, HIDDEN, device=device).bfloat16()
    expected = layer(x.flatten(0, 1)).view_as(x)
    assert torch.equal(layer(x), expected)
    assert torch.equal(layer(x.mT.contiguous().mT), expected)
    assert layer(x[0, 0]).shape == (HIDDEN,)
    assert layer(x[:0]).shape == (0, 5, HIDDEN)

    workspace = x.new_empty(layer.workspace_bytes(20), dtype=torch.uint8)
    residual = layer(x, add=x)
    assert torch.equal(layer(x, add=x, out=x, workspace=workspace), residual)
    with pytest.raises(ValueError, match="out has strides"):
        layer(x, out=x.new_empty(5, 4, HIDDEN).transpose(0, 1))
