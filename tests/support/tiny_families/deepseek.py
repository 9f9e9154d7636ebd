LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "head_dim": 16,
    "v_head_dim": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 160,
    "mscale": 0.5,
    "mscale_all_dim": 1.5,
}
FAMILIES = {
    "glm4_moe_lite": LATENT | {"rms_norm_eps": 0.01, "attention_bias": True},
    "deepseek_v3": LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "rope_scaling": YARN, "first_k_dense_replace": 1}
    | {"n_group": 4, "topk_group": 2, "n_shared_experts": 2, "norm_topk_prob": False},
}
KINDS = ["glm4_moe_lite"]
