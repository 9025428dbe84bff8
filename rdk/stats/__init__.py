"""Mergeable statistics of tokens and hidden states, and the pass that gathers them."""
