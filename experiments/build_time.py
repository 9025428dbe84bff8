"""The default `rdk build` from start to end, as a user runs it, with the time of each stage."""

import subprocess
import sys
import time
from pathlib import Path

import typer

import rdk
from experiments.common import record

_TIMED = """
import sys, time
started, last = time.monotonic(), {}
import rdk

def progress(stage, done, total):
    last.setdefault(stage, [time.monotonic() - started, 0])[1] = time.monotonic() - started

rdk.build(sys.argv[1], sys.argv[3], draft=sys.argv[2], progress=progress)
print("; ".join(f"{stage}: {a:.1f} to {b:.1f} s" for stage, (a, b) in last.items()))
"""


def main(name: str, model: str, draft: str, out: Path, weights: str = "real") -> None:
    started = time.monotonic()
    stages = subprocess.check_output([sys.executable, "-c", _TIMED, model, draft, out], text=True)
    seconds, about = time.monotonic() - started, rdk.open_bundle(out).about
    assert about.results is not None
    result = {
        "seconds": seconds,
        "stages": stages.strip(),
        "tokens": about.data.tokens,
        "sketch": str(about.sketch),
        "retention": {head: own.retention for head, own in about.results.heads.items()},
        "additions": about.boost and about.boost.kept,
    }
    print(result, flush=True)
    record(f"build_time_{name}", weights=weights, result=result)


if __name__ == "__main__":
    typer.run(main)
