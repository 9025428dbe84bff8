"""What the experiments share: the models, and results as data with the machine that gave them."""

import json
import random
from importlib.metadata import version
from pathlib import Path
from typing import Any

import rdk
from rdk.evaluate.timer import device_name
from rdk.files import save_bytes
from rdk.models.placement import choose_device

RESULTS = Path(__file__).parent / "results"
TUNING = Path(__file__).parent / "prompts" / "tuning.jsonl"
OUT = Path("out")
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"


def record(name: str, **results: Any) -> None:
    """Write results/NAME.json, with each item of a list on one line."""
    device = choose_device(None)
    packages = ["torch", "triton"] if device.type == "cuda" else ["torch"]
    machine = {"device": device_name(device), **{package: version(package) for package in packages}}
    sections = []
    for key, value in _rounded({"machine": machine, **results}).items():
        items = (
            ",\n".join(f"  {json.dumps(item)}" for item in value)
            if isinstance(value, list)
            else None
        )
        sections.append(f' "{key}": ' + (json.dumps(value) if items is None else f"[\n{items}\n ]"))
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def built(name: str, target: str, draft: str) -> Path:
    """The default build for these models, kept in out/ for the next experiment."""
    if not (path := OUT / name).exists():
        rdk.build(target, path, draft=draft)
    return path


def stratified(spec_bench: Path, each: int) -> Path:
    """A file with a seeded sample of `each` prompts from every category."""
    groups: dict[str, list[str]] = {}
    for line in spec_bench.read_text("utf-8").strip().split("\n"):
        groups.setdefault(json.loads(line)["category"], []).append(line)
    lines = [line for group in groups.values() for line in random.Random(0).sample(group, each)]
    save_bytes("\n".join(lines).encode(), path := OUT / f"spec_bench-{each}.jsonl")
    return path


def rows_of(
    comparison: rdk.Comparison, *, categories: bool = False, **labels: str
) -> list[dict[str, Any]]:
    """Acceptance alone: head_speed.py does the timing."""
    dropped = [
        "label",
        "bytes",
        "microseconds",
        "speedup",
        "speedup_interval",
        "missed",
        "histogram",
    ]
    rows = comparison.to_json()["results"]
    for row in rows:
        for name in ["categories", *dropped]:
            figures = row.pop(name, None)
            if name == "categories" and categories:
                row["retention_by_category"] = {
                    key: own.get("retention") for key, own in figures.items()
                }
    counts = {name: comparison.settings[name] for name in ("prompts", "positions")}
    return [labels | counts | {k: v for k, v in row.items() if v is not None} for row in rows]
