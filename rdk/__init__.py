"""Reduced draft vocabularies, and draft heads that bring the pruned tokens back.

The names in `__all__` are the public interface. The modules beneath them may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rdk.errors import RdkError, RdkWarning

if TYPE_CHECKING:
    from rdk.benchmark.running import Benchmark, ablate, bench
    from rdk.benchmark.workload import Workload
    from rdk.bundle import Bundle, open_bundle
    from rdk.corpus.sources import Corpus
    from rdk.decoding.generating import Generation, generate
    from rdk.decoding.tree import TreeShape
    from rdk.evaluation.comparing import compare
    from rdk.evaluation.report import write_report
    from rdk.evaluation.results import Comparison
    from rdk.heads.base import Head
    from rdk.heads.loading import load_head
    from rdk.heads.materials import Materials
    from rdk.logits import Sampling
    from rdk.workflows.building import build
    from rdk.workflows.checking import Verdict, check
    from rdk.workflows.counting import count
    from rdk.workflows.exporting import convert, write_map, write_probs
    from rdk.workflows.from_engine import build_from_record, build_in_sglang
    from rdk.workflows.merging import merge

__version__ = "0.1.0"
__all__ = [
    "Benchmark",
    "Bundle",
    "Comparison",
    "Corpus",
    "Generation",
    "Head",
    "Materials",
    "RdkError",
    "RdkWarning",
    "Sampling",
    "TreeShape",
    "Verdict",
    "Workload",
    "ablate",
    "bench",
    "build",
    "build_from_record",
    "build_in_sglang",
    "check",
    "compare",
    "convert",
    "count",
    "generate",
    "load_head",
    "merge",
    "open_bundle",
    "write_map",
    "write_probs",
    "write_report",
]

# Imported on first use: `rdk --help` must not wait for torch.
_HOMES = {
    "benchmark.running": ["Benchmark", "ablate", "bench"],
    "benchmark.workload": ["Workload"],
    "bundle": ["Bundle", "open_bundle"],
    "corpus.sources": ["Corpus"],
    "decoding.generating": ["Generation", "generate"],
    "decoding.tree": ["TreeShape"],
    "evaluation.comparing": ["compare"],
    "evaluation.report": ["write_report"],
    "evaluation.results": ["Comparison"],
    "heads.base": ["Head"],
    "heads.loading": ["load_head"],
    "heads.materials": ["Materials"],
    "logits": ["Sampling"],
    "workflows.building": ["build"],
    "workflows.checking": ["Verdict", "check"],
    "workflows.counting": ["count"],
    "workflows.exporting": ["convert", "write_map", "write_probs"],
    "workflows.from_engine": ["build_from_record", "build_in_sglang"],
    "workflows.merging": ["merge"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"rdk.{module}"), name)
    raise AttributeError(f"module 'rdk' has no attribute {name!r}")
