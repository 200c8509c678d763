"""Tiny random models of every type in transformers that calls the recurrent hooks."""

import dataclasses

import torch

VOCABULARY = 50
# Each configuration takes those of these that it has a field for.
SIZES = {
    "vocab_size": VOCABULARY,
    "unpadded_vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
    "routed_scaling_factor": 1.0,
    **dict.fromkeys(["hidden_size", "intermediate_size"], 32),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["swa_num_attention_heads", "swa_num_key_value_heads"], 2),
    **dict.fromkeys(["head_dim", "swa_head_dim", "v_head_dim", "qk_nope_head_dim"], 16),
    **dict.fromkeys(["kv_lora_rank", "hc_lowrank", "block_multiple_of", "loop_gate_rank"], 8),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["shared_intermediate_size", "moe_shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group", "indexer_kv_heads"], 1),
    **dict.fromkeys(["num_experts_per_tok", "indexer_n_heads", "index_n_heads"], 2),
    **dict.fromkeys(["indexer_head_dim", "index_head_dim", "indexer_budget"], 16),
    "indexer_compress_ratio": 4,
    "n_layers_per_attn_res_block": 1,
    **dict.fromkeys(["state_size", "ssm_state_size", "mamba_d_state"], 8),
    **dict.fromkeys(["num_heads", "mamba_n_heads", "mamba_num_heads", "linear_num_value_heads"], 4),
    **dict.fromkeys(["n_groups", "mamba_n_groups", "linear_num_key_heads", "linear_num_heads"], 2),
    **dict.fromkeys(["chunk_size", "mamba_chunk_size", "linear_key_head_dim"], 8),
    **dict.fromkeys(["mamba_head_dim", "linear_value_head_dim", "linear_head_dim"], 16),
    "mamba_d_ssm": 64,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
CONVOLVING = {"layer_types": ["conv", "full_attention"]}
SHARED = {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]}
LOOKING_UP = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 16,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 64,
    "split_ngram_parts": 1,
}
LOOPING = {"num_hidden_layers": 3, "loop_layer_index_start": 1, "loop_layer_index_end": 2}
# By the name of its folder in transformers: the start of its classes' names, and its own options.
MODELS = {
    "bailing_hybrid": ("BailingHybrid", {"layer_group_size": 2}),
    "bamba": ("Bamba", {"attn_layer_indices": [1]}),
    "falcon_h1": ("FalconH1", {}),
    "falcon_mamba": ("FalconMamba", {}),
    "glm5_next": ("Glm5NextText", {"num_hidden_layers": 4, "q_lora_rank": 8, "head_dim": 0}),
    "granitemoehybrid": ("GraniteMoeHybrid", HYBRID),
    "inkling": ("InklingText", {}),
    "inkling2": ("Inkling2Text", {}),
    "inkling2_loop": ("Inkling2LoopText", LOOPING),
    "jamba": ("Jamba", {"attn_layer_period": 2, "attn_layer_offset": 1}),
    "kimi_linear": ("KimiLinear", HYBRID),
    "lara_mini": ("LaraMini", HYBRID),
    "lfm2": ("Lfm2", CONVOLVING),
    "lfm2_moe": ("Lfm2Moe", CONVOLVING),
    "lfm3": ("Lfm3", CONVOLVING),
    "liquid_codec": ("LiquidCodecDecoder", {"layer_types": ["conv", "sliding_attention"]}),
    "mamba": ("Mamba", {}),
    "mamba2": ("Mamba2", {}),
    "nemotron_h": ("NemotronH", {"layers_block_type": ["mamba", "attention"]}),
    "olmo_hybrid": ("OlmoHybrid", HYBRID),
    "qwen3_5": ("Qwen3_5Text", HYBRID),
    "qwen3_5_moe": ("Qwen3_5MoeText", HYBRID),
    "qwen3_next": ("Qwen3Next", HYBRID),
    "qwen4": ("Qwen4Text", {"num_hidden_layers": 4}),
    "qwen4_exp": ("Qwen4ExpText", {"num_hidden_layers": 4} | LOOKING_UP),
    "qwen4_moe": ("Qwen4MoeText", {"num_hidden_layers": 4} | LOOKING_UP),
    "rwkv": ("Rwkv", {}),
    "zamba": ("Zamba", SHARED),
    "zamba2": ("Zamba2", SHARED),
}


def tiny(kind, **options):
    """With a head that predicts tokens, if the type has one."""
    import transformers

    name, own = MODELS[kind]
    configuration = getattr(transformers, f"{name}Config")
    fields = {field.name for field in dataclasses.fields(configuration)}
    sizes = {key: value for key, value in SIZES.items() if key in fields}
    with_head = getattr(transformers, f"{name.removesuffix('Text')}ForCausalLM", None)
    torch.manual_seed(0)
    model = (with_head or getattr(transformers, f"{name}Model"))(
        configuration(**sizes | own | options)
    )
    with torch.no_grad():  # biases start at zero, and whole projections too in some models
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()
