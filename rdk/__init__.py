"""Reduced draft vocabularies, and draft heads that bring the pruned tokens back."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rdk.errors import RdkError, RdkWarning

if TYPE_CHECKING:
    from rdk.building import build, count
    from rdk.bundle import Bundle, open_bundle
    from rdk.exporting import write_map, write_probs
    from rdk.heads.base import Head
    from rdk.heads.loading import load_head

__version__ = "0.1.0"
__all__ = [
    "Bundle",
    "Head",
    "RdkError",
    "RdkWarning",
    "build",
    "count",
    "load_head",
    "open_bundle",
    "write_map",
    "write_probs",
]

# Imported on first use: `rdk --help` and SGLang's plugin loader must not wait for torch.
_HOMES = {
    "Bundle": "rdk.bundle",
    "Head": "rdk.heads.base",
    "build": "rdk.building",
    "count": "rdk.building",
    "load_head": "rdk.heads.loading",
    "open_bundle": "rdk.bundle",
    "write_map": "rdk.exporting",
    "write_probs": "rdk.exporting",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rdk' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
