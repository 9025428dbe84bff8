"""Comparing heads: traces, scores, intervals and reports."""
