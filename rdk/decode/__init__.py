"""A small, lossless speculative decoder on transformers: draft, verify, commit."""
