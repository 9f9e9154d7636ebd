"""From a model's files to a decoder with its weights, and a tokenizer."""
