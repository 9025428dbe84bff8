"""A model's tokenizer, config and weights, on transformers."""
