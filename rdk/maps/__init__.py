"""Ranking, checking and converting token maps, and weaker-drafter probabilities."""

RANKINGS = ("freq", "var", "mean", "blend")
FORMATS = ("sglang", "d2t", "speculators", "trtllm", "modelopt", "json", "txt")
