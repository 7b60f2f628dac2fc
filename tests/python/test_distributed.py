"""moefuse.distributed in real processes, against transformers' layers in float32."""

import copy
import os

import pytest
import torch

from families import HIDDEN, VOCABULARY, block_output, load_model, moe_blocks, save_model
from moefuse.distributed import AllReduceMoE, AllToAllMoE
from ranks import LOOPBACK, lose_the_last_rank, run_layers, run_ranks
from support import REPOSITORY, assert_within_contract, run

# Between them: six experts on four ranks, a gated shared expert, a routed scale, biases and hash routing.
LAYERS = {"qwen2_moe": 1, "deepseek_v3": 1, "gpt_oss": 1, "deepseek_v4": 0}
CHANGES = {"qwen2_moe": {"num_experts": 6}}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    torch.manual_seed(0)
    return {
        family: (save_model(family, tmp_path_factory.mktemp(family), **CHANGES.get(family, {})), index)
        for family, index in LAYERS.items()
    }


def rank_oracle(block, rank, size):
    """The block with the down projections of the other ranks' parts set to zero."""
    block = copy.deepcopy(block)
    for name, tensor in block.named_parameters():
        if "down_proj" in name:
            for owner, part in enumerate(tensor.tensor_split(size, dim=1 if "shared" in name else 0)):
                part.mul_(owner == rank)
    return block


def check_layers(checkpoints, folder, backend, device, counts, tensor_parallel=1):
    size, tokens = len(counts), sum(counts)
    x, token_ids = torch.randn(tokens, HIDDEN).bfloat16(), torch.randint(VOCABULARY, (tokens,))
    ranks = run_ranks(run_layers, size, backend, device, folder, checkpoints, x, token_ids, counts, tensor_parallel)

    def expected(block):
        return block_output(block, x[None].float(), token_ids[None])[0]

    for family, (checkpoint, index) in checkpoints.items():
        block = moe_blocks(load_model(checkpoint, "cpu"))[index]
        results = [rank[family] for rank in ranks]
        whole = expected(block)
        for rank, result in enumerate(results):
            if tensor_parallel == 1:
                assert_within_contract(result["part"], expected(rank_oracle(block, rank, size)))
            assert_within_contract(result["reduced"], whole)
            assert torch.equal(result["exchanged"], result["again"])
        assert_within_contract(sum(result["part"].float() for result in results), whole, 0.005)
        assert_within_contract(torch.cat([result["exchanged"] for result in results]), whole, 0.005)


@pytest.mark.parametrize("counts", [[40, 24], [0, 64]], ids=["both-busy", "one-idle"])
def test_two_processes_over_gloo(checkpoints, tmp_path, device, counts):
    check_layers(checkpoints, tmp_path, "gloo", device, counts)


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_four_processes_over_gloo(checkpoints, tmp_path, tensor_parallel):
    check_layers(checkpoints, tmp_path, "gloo", "cpu", [33, 0, 1, 30], tensor_parallel)


def test_one_process_over_nccl(checkpoints, tmp_path, gpu):
    check_layers(checkpoints, tmp_path, "nccl", gpu, [64])


@pytest.mark.parametrize("kind", [AllReduceMoE, AllToAllMoE])
def test_a_killed_rank_gives_the_others_an_error(checkpoints, tmp_path, device, kind):
    x = torch.randn(8, HIDDEN).bfloat16()
    size = 4 if device == "cpu" else 2
    *survivors, killed = run_ranks(lose_the_last_rank, size, "gloo", device, tmp_path, kind, *checkpoints["gpt_oss"], x)
    assert killed is None
    assert all("peer" in message or "Broken pipe" in message for message in survivors), survivors


def test_the_torchrun_example(checkpoints, tmp_path, python):
    folder, index = checkpoints["qwen2_moe"]
    torchrun = (python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    example = (REPOSITORY / "examples" / "expert_parallel.py", folder, f"--layer={index}", "--device=cpu")
    output = run(*torchrun, *example, env=os.environ | LOOPBACK, timeout=300)
    assert "rank 0 holds 3 experts" in output
    assert "rank 1 holds 3 experts" in output
