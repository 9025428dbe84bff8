"""Serving and benchmarking in any engine. `engine` says what an engine's folder provides."""
