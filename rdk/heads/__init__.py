"""Draft heads: from a drafter's hidden states to a distribution over the target's tokens."""
