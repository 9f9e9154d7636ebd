_COMMON = {
    "sliding_window": 24,
    "global_head_dim": 64,
    "final_logit_softcapping": 5.0,
    "pad_token_id": None,
    "tie_word_embeddings": False,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    "num_hidden_layers": 4,
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 2}
_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 64}
FAMILIES = {
    "gemma4_text": {
        **_COMMON,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 320,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "gemma4_text-experts": {**_COMMON, **_KEYS_AS_VALUES, **_EXPERTS, "hidden_size_per_layer_input": 0},
    "gemma4_unified_text": {**_COMMON, **_KEYS_AS_VALUES, "num_kv_shared_layers": 1, "attention_bias": True},
}
KINDS = ["gemma4_text"]
