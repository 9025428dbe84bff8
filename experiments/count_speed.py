"""`rdk count` against a loop of `tokenizer.encode`, and its memory and time as the corpus grows.

The corpus is as much Python source as this environment holds: distinct, real and mixed with prose.
The largest size repeats it, far apart: no unit of work sees any text twice.
"""

import json
import resource
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import typer

import rdk
from experiments.common import SMOL_135M, record
from rdk.models.source import ModelSource
from rdk.store.contents import statistics_of


def write_corpus(path: Path, megabytes: int) -> None:
    with path.open("w") as file:
        for source in cycle(sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))):
            file.write(json.dumps({"text": source.read_text(errors="replace")}) + "\n")
            if file.tell() > megabytes * 10**6:
                return


def counted(corpus: Path) -> dict[str, float]:
    """In a process of its own, for the peak of its memory."""
    count = rdk.count
    started = time.perf_counter()
    count(SMOL_135M, corpus.with_suffix(".bundle"), data=corpus)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1 if sys.platform == "darwin" else 1e-3
    )
    return {"seconds": time.perf_counter() - started, "peak_megabytes": peak / 1e6}


def looped(corpus: Path) -> dict[str, float]:
    started = time.perf_counter()
    tokenizer, counts = ModelSource(SMOL_135M).tokenizer, Counter[int]()
    with corpus.open() as lines:
        for line in lines:
            counts.update(tokenizer.encode(json.loads(line)["text"]))
    seconds = time.perf_counter() - started
    ours = statistics_of(rdk.open_bundle(corpus.with_suffix(".bundle"))).counts.tolist()
    if ours != [counts[token] for token in range(len(ours))]:
        raise RuntimeError("the counts differ")
    return {"loop_seconds": seconds}


def main(megabytes: Annotated[list[int] | None, typer.Argument()] = None) -> None:
    """The loop runs on the first size alone."""
    results: list[dict[str, float]] = []
    with tempfile.TemporaryDirectory() as folder:
        for size in megabytes or [100, 1000]:
            write_corpus(corpus := Path(folder, "corpus.jsonl"), size)
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                row = {"megabytes": size, **pool.submit(counted, corpus).result()}
            results.append(row if results else row | looped(corpus))
            print(results[-1], flush=True)
    record("count_speed", tokenizer=SMOL_135M, results=results)


if __name__ == "__main__":
    typer.run(main)
