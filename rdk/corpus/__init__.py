"""Files, datasets and the built-in prompts, turned into text and tokens."""
