"""MoE.from_checkpoint against transformers' own layers."""

import json

import pytest
import torch

import moefuse
from families import HIDDEN, VOCABULARY, WHOLE_LAYERS, block_output, load_model, moe_blocks, save_model
from support import assert_within_contract


def inputs(device):
    return torch.randn(2, 32, HIDDEN, device=device).bfloat16(), torch.randint(VOCABULARY, (2, 32), device=device)


@pytest.mark.parametrize("family", WHOLE_LAYERS)
def test_layers_give_transformers_fp32_output(tmp_path, device, family):
    blocks = moe_blocks(load_model(save_model(family, tmp_path), device))
    assert blocks
    x, token_ids = inputs(device)
    for index, block in blocks.items():
        layer = moefuse.MoE.from_checkpoint(tmp_path, layer=index, device=device)
        assert_within_contract(layer(x, token_ids=token_ids), block_output(block, x.float(), token_ids))


@pytest.mark.parametrize(
    ("family", "expert_ranks", "tensor_ranks"), [("gpt_oss", 3, 2), ("qwen2_moe", 2, 1), ("mixtral", 8, 1)]
)
def test_the_ranks_sum_to_the_layer(tmp_path, device, family, expert_ranks, tensor_ranks):
    save_model(family, tmp_path)
    x, _ = inputs(device)

    def output(**shard):
        return moefuse.MoE.from_checkpoint(str(tmp_path), 1, device=device, **shard)(x, out_dtype=torch.float32)

    parts = [
        output(expert_parallel=(expert_rank, expert_ranks), tensor_parallel=(tensor_rank, tensor_ranks))
        for expert_rank in range(expert_ranks)
        for tensor_rank in range(tensor_ranks)
    ]
    assert_within_contract(sum(parts), output())


def test_refusals(tmp_path):
    folder = save_model("deepseek_v3", tmp_path / "model")
    with pytest.raises(ValueError, match="layer is 0"):
        moefuse.MoE.from_checkpoint(folder, layer=0)
    with pytest.raises(TypeError, match="layer is '1'"):
        moefuse.MoE.from_checkpoint(folder, layer="1")
    with pytest.raises(TypeError, match="expert_parallel is 2"):
        moefuse.MoE.from_checkpoint(folder, layer=1, expert_parallel=2)
    with pytest.raises(moefuse.CheckpointError, match="absent"):
        moefuse.MoE.from_checkpoint(str(tmp_path / "absent"), layer=1)

    shard = folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1000])
    with pytest.raises(moefuse.CheckpointError, match=r"model\.safetensors"):
        moefuse.MoE.from_checkpoint(folder, layer=1)
    (folder / "config.json").write_text(json.dumps({"model_type": "jetmoe"}))
    with pytest.raises(moefuse.CheckpointError, match="jetmoe"):
        moefuse.MoE.from_checkpoint(folder, layer=1)
