"""Run these from the top of the repository, as `python -m experiments.NAME`."""

from rdk.memory import reuse_freed_memory

reuse_freed_memory()
