"""Running an engine in a process of its own: its crash may kill the one that started it."""

import json
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import Any

import msgspec

from rdk.errors import RdkError
from rdk.serving.engine import Answer, Batch, Launcher

_BATCH_DONE = "RDK: batch done"
# Before each line of a traceback may stand the process or its rank, the level, time and file.
_CAUSE = re.compile(
    r"(\(\S+ pid=\d+\) |\[rank\d+\]: )*(ERROR [^]]*\] )?"
    r"(?P<cause>([\w.]*(Error|Exception)\b|\w+: error: ).*)"
)

# Answers a batch. With the answers, how many cycles had each accept length.
Generate = Callable[[Batch], tuple[list[Answer], dict[int, int]]]


@dataclass(frozen=True)
class Job:
    """Of its last batch."""

    environment: dict[str, str]
    seconds: float
    answers: list[Answer]
    histogram: dict[int, int]


def run_job(
    launcher: Launcher,
    flags: Sequence[str],
    batches: Sequence[Batch],
    on_log: Callable[[str], None] = lambda line: None,
    on_batch: Callable[[int], None] = lambda index: None,
) -> Job:
    with tempfile.TemporaryDirectory(prefix="rdk-") as name:
        Path(name, "job.json").write_text(json.dumps([flags, batches]))
        causes = _watch([sys.executable, "-P", "-u", "-m", launcher.JOB, name], on_log, on_batch)
        if not (result := Path(name, "result.json")).exists():
            ours = [line for line in causes if "RdkError" in line]
            cause = (ours or causes or ["it stopped with no message"])[-1]
            raise RdkError(f"{launcher.NAME} failed: {cause}")
        return msgspec.json.decode(result.read_bytes(), type=Job)


def do_job(
    start: Callable[[list[str]], AbstractContextManager[tuple[Generate, dict[str, str]]]],
) -> None:
    """The other side of `run_job`. `start` takes the flags, and also gives the environment."""
    folder = Path(sys.argv[1])
    threading.Thread(target=_end_with_parent, args=[folder], daemon=True).start()
    flags, batches = json.loads((folder / "job.json").read_text())
    with start(flags) as (generate, environment):
        for batch in batches:
            started = time.perf_counter()
            answers, histogram = generate(batch)
            job = Job(environment, time.perf_counter() - started, answers, histogram)
            print(_BATCH_DONE)
    (folder / "result.json").write_bytes(msgspec.json.encode(job))


def _end_with_parent(folder: Path) -> None:
    """However the parent ends, kill -9 included, its end of this pipe closes."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _watch(
    command: list[str], on_log: Callable[[str], None], on_batch: Callable[[int], None]
) -> list[str]:
    """Run the command and all that it starts to their end. Returns the lines that name errors."""
    causes: deque[str] = deque(maxlen=50)
    done = 0
    # Its standard input is a pipe for `_end_with_parent`.
    pipes: dict[str, Any] = dict(stdin=PIPE, stdout=PIPE, stderr=STDOUT, errors="replace")
    with Popen(command, start_new_session=True, text=True, **pipes) as child:
        try:
            for line in map(str.rstrip, child.stdout or ()):
                if line.endswith(_BATCH_DONE):
                    on_batch(done)
                    done += 1
                    continue
                on_log(line)
                if (cause := _CAUSE.match(line)) and "root cause above" not in line:
                    causes.append(cause["cause"])
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    return list(causes)
