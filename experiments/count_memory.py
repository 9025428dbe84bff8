"""The peak memory of `rdk count` on text that has no spaces, and on the longest record allowed."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from experiments.common import SMOL_135M, record
from rdk.corpus.faults import MAX_RECORD

_LONGEST = MAX_RECORD - 200  # characters, leaving room for the JSON around them
_HAN = [chr(code) for code in range(0x4E00, 0x5A00)] + ["，", "。"] * 150


def chinese(characters: int) -> str:
    """Random, so that no stretch of it repeats."""
    draw = random.Random(characters)
    steps = (min(1 << 16, characters - done) for done in range(0, characters, 1 << 16))
    return "".join("".join(draw.choices(_HAN, k=step)) for step in steps)


def paragraphs() -> str:
    text = chinese(33_300_000)
    return "\n".join(text[start : start + 300] for start in range(0, len(text), 300))


def english(characters: int) -> str:
    """Made-up words, 50,000 of them."""
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 8))) for _ in range(50_000)]
    return " ".join(draw.choices(words, k=characters // 5))[:characters]


def line(**fields: str) -> str:
    return json.dumps(fields, ensure_ascii=False) + "\n"


CASES: dict[str, Callable[[], str]] = {
    "spaced-100MB.txt": lambda: english(10**8),
    "chinese-100MB.txt": paragraphs,
    "chinese-line-12MB.jsonl": lambda: line(text=chinese(4_000_000)),
    "letter-longest-line.txt": lambda: "a" * _LONGEST,
    "chinese-longest-line.jsonl": lambda: line(text=chinese(_LONGEST)),
    "chinese-longest-answer.jsonl": lambda: line(prompt="?", response="🙂" + chinese(_LONGEST)),
    "spaced-longest-line.jsonl": lambda: line(text=english(_LONGEST)),
}


def measure(file: Path) -> dict[str, object]:
    command = ["count", SMOL_135M, "--data", str(file), "--out", f"{file}.bundle"]
    # A child's own figure starts from its parent's peak, which the text above has raised.
    script = (
        "import atexit, re, sys; from rdk_cli.main import main; atexit.register(lambda: print("
        "re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])); main()"
    )
    started = time.perf_counter()
    shown = subprocess.check_output([sys.executable, "-c", script, *command], text=True)
    return {
        "case": file.name,
        "seconds": time.perf_counter() - started,
        "peak_megabytes": int(shown.split()[-1]) * 1024 / 1e6,
    }


def main(cases: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """On Linux. By default every case."""
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for name in cases or CASES:
            (file := Path(folder, name)).write_text(CASES[name]())
            results.append(measure(file))
            print(results[-1], flush=True)
            file.unlink()
    record("count_memory", tokenizer=SMOL_135M, results=results)


if __name__ == "__main__":
    typer.run(main)
