"""Models in GGUF files, which hold their config and tokenizer beside the weights."""
