"""Statistics of tokens and hidden states, in forms that merge. Nothing here runs a model."""
