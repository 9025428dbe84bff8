"""One file for each family of SGLang's speculative workers, and what they share."""
