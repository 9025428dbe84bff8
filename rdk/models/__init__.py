"""Targets, drafters and their vocabularies, on transformers."""
