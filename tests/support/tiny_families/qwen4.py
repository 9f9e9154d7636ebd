DENSE = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "partial_rotary_factor": 0.5,
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 24,  # with few, groups would tie at a score of 0
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
NGRAMS = {
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 4,
    "split_ngram_parts": 4,
    "eos_token_id": 7,
}
FAMILIES = {
    "qwen4_text": DENSE | {"indexer_budget": 256, "layer_types": ["linear_attention", *["full_attention"] * 2]},
    "qwen4_exp_text": DENSE | EXPERTS | NGRAMS | {"output_gate_type": "sigmoid"},
}
KINDS = ["qwen4_exp_text"]
