"""A small model of each family that transformers has, with weights that reach the clamps."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

HIDDEN, VOCABULARY = 128, 96

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 3,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
QWEN = {"num_experts": 8, "moe_intermediate_size": 128, "head_dim": 32}
SHARED = {"shared_expert_intermediate_size": 256}
ALL_ATTENTION = {"layer_types": ["full_attention"] * 2}
COUNTED = {"n_routed_experts": 8, "moe_intermediate_size": 128, "n_shared_experts": 2, "routed_scaling_factor": 2.5}
GROUPS = {"n_group": 4, "topk_group": 2}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
DENSE_FIRST = {"first_k_dense_replace": 1}
INDEXER = {"index_n_heads": 2, "index_head_dim": 32}

FAMILIES = {
    "deepseek_v2": COUNTED | GROUPS | LATENT | DENSE_FIRST | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": COUNTED | GROUPS | LATENT | DENSE_FIRST,
    "deepseek_v32": COUNTED | GROUPS | LATENT | DENSE_FIRST | INDEXER,
    "deepseek_v4": COUNTED
    | INDEXER
    | {
        "n_shared_experts": 1,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "mlp_layer_types": ["hash_moe", "moe"],
    },
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 128,
        "head_dim": 32,
        "hidden_size_per_layer_input": 0,
    },
    "glm4_moe": COUNTED | DENSE_FIRST | {"head_dim": 32},
    "glm4_moe_lite": COUNTED | LATENT,
    "glm_moe_dsa": COUNTED | LATENT | DENSE_FIRST | INDEXER,
    "gpt_oss": {"num_local_experts": 8, "head_dim": 32},
    "granitemoe": {"num_local_experts": 8},
    "kimi_linear": LATENT | ALL_ATTENTION | {"num_local_experts": 8, "moe_intermediate_size": 128, "q_lora_rank": None},
    "llama4_text": {"num_local_experts": 8, "num_experts_per_tok": 1, "intermediate_size_mlp": 128, "head_dim": 32},
    "minimax_m2": {"num_local_experts": 8, "head_dim": 32},
    "mixtral": {"num_local_experts": 8},
    "nemotron_h": COUNTED
    | {"layers_block_type": ["attention", "moe"], "head_dim": 32, "moe_shared_expert_intermediate_size": 256},
    "olmoe": {"num_experts": 8},
    "qwen2_moe": QWEN | SHARED,
    "qwen3_5_moe": QWEN | SHARED | ALL_ATTENTION,
    "qwen3_5_moe_text": QWEN | SHARED | ALL_ATTENTION,
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "qwen3_next": QWEN | SHARED | ALL_ATTENTION,
    "qwen3_vl_moe": QWEN,
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": HIDDEN}
# These keep their language model's settings under text_config.
MULTIMODAL = ("qwen3_5_moe", "qwen3_vl_moe")
# Its router and its experts read differently normalized tokens, so it has no MoE(x).
WHOLE_LAYERS = [family for family in FAMILIES if family != "gemma4_text"]
CLAMPED = ("deepseek_v4", "gpt_oss")

transformers.logging.disable_progress_bar()


def auto_class(config):
    return AutoModelForImageTextToText if config.model_type in MULTIMODAL else AutoModelForCausalLM


def moe_blocks(model):
    """By layer."""
    names = [name.split(".") for name, _ in model.named_modules() if name.endswith(".experts") and "packed" not in name]
    return {int(name[name.index("layers") + 1]): model.get_submodule(".".join(name[:-1])) for name in names}


@torch.no_grad()
def save_model(family, folder, **changes):
    """In BF16, as models are published."""
    settings = COMMON | FAMILIES[family] | changes
    nested = {"text_config": settings, "vision_config": dict(VISION)}
    config = AutoConfig.for_model(family, **nested if family in MULTIMODAL else settings)
    model = auto_class(config).from_config(config, dtype=torch.bfloat16)
    deviation = settings["hidden_size"] ** -0.5
    gain = 6 if family in CLAMPED else 1
    for block in moe_blocks(model).values():
        for name, tensor in block.state_dict().items():
            if name.endswith("tid2eid"):
                tensor.copy_(torch.rand(VOCABULARY, 8).topk(tensor.shape[1]).indices)
            elif "bias" in name:
                tensor.normal_(std=0.2)
            elif "down_proj" in name:
                tensor.normal_(std=deviation / gain**2)
            elif "gate_proj" in name or "up_proj" in name:
                tensor.normal_(std=deviation * gain)
            elif tensor.dim() == 2:
                tensor.normal_(std=deviation)
    model.save_pretrained(folder)
    return folder


def load_model(folder, device, dtype=torch.float32, experts="eager"):
    model = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=dtype, experts_implementation=experts
    )
    for module in model.modules():
        if type(module).__name__ == "DeepseekV4RMSNorm":  # loaded as float32, which its own linears refuse
            module.to(dtype)
    return model.to(device).requires_grad_(False)


def block_output(block, x, token_ids):
    out = block(x, token_ids) if hasattr(block, "is_hash") else block(x)
    return (out[0] if isinstance(out, tuple) else out).view(x.shape)
