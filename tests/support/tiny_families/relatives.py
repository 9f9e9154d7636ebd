_WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}
_LONG = {"rope_type": "longrope", "short_factor": [1 + at / 10 for at in range(12)], "long_factor": [*range(2, 14)]}
FAMILIES = {
    "ministral": _WINDOWS,
    "ministral3": {"rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
    "phi3": {"sliding_window": 24, "pad_token_id": None},
    "phi3-long": {
        "hidden_size": 128,
        "sliding_window": 2048,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 40,
        "rope_scaling": _LONG,
        "pad_token_id": None,
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 24, "pad_token_id": None},
    "olmo3": {**_WINDOWS, "rope_scaling": _YARN, "pad_token_id": None},
}
