"""Running an engine in a process of its own: a scheduler's crash kills the one that started it."""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rdk.errors import RdkError
from rdk.sglang.plugin import settling_drafts

_BATCH_DONE = "RDK: batch done"
_RENAMED = {
    "--mem-fraction": "--mem-fraction-static",
    "--cuda-graph-max-bs": "--cuda-graph-max-bs-decode",
    "--cuda-graph-bs": "--cuda-graph-bs-decode",
    "--speculative-algo": "--speculative-algorithm",
    "--speculative-draft": "--speculative-draft-model-path",
    "--disable-cuda-graph": "--disable-decode-cuda-graph --disable-prefill-cuda-graph",
    "--enable-flashinfer-allreduce-fusion": "--flashinfer-allreduce-fusion-backend auto",
    **dict.fromkeys(["--show-time-cost", "--triton-attention-reduce-in-fp32"], ""),  # did nothing
    **dict.fromkeys(["--tp", "--tensor-parallel-size"], "--tp-size"),
    **dict.fromkeys(["--dp", "--data-parallel-size"], "--dp-size"),
}

Batch = list[tuple[list[int], dict[str, Any]]]  # each request's ids and sampling parameters


def current_spelling(server_args: Sequence[str]) -> list[str]:
    """Flags that SGLang has renamed, or no longer lets be abbreviated."""
    words = []
    for word in server_args:
        flag, equals, value = word.partition("=")
        words += (_RENAMED[flag].split() + [value] * len(equals)) if flag in _RENAMED else [word]
    return words


def run_job(
    server_args: Sequence[str],
    batches: Sequence[Batch],
    on_log: Callable[[str], None] = lambda line: None,
    on_batch: Callable[[int], None] = lambda index: None,
) -> dict[str, Any]:
    """The `environment`, and for each of the `batches` its `seconds` and SGLang's `outputs`."""
    if find_spec("sglang") is None:
        raise RdkError("SGLang is not installed: install RDK with its `sglang` extra")
    with tempfile.TemporaryDirectory(prefix="rdk-") as name:
        folder = Path(name)
        job = {"server_args": current_spelling(server_args), "batches": batches}
        (folder / "job.json").write_text(json.dumps(job))
        causes = _watch([sys.executable, "-P", "-u", "-m", __name__, name], on_log, on_batch)
        if not (folder / "result.json").exists():
            ours = [line for line in causes if "RdkError" in line]
            raise RdkError(
                f"SGLang failed: {(ours or causes or ['it stopped with no message'])[-1]}"
            )
        return dict(json.loads((folder / "result.json").read_text()))


def _watch(
    command: list[str], on_log: Callable[[str], None], on_batch: Callable[[int], None]
) -> list[str]:
    """Run the command and all that it starts to their end. Returns the lines that name errors."""
    causes: deque[str] = deque(maxlen=50)
    done = 0
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,  # see `_end_with_parent`
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as child:
        try:
            for line in map(str.rstrip, child.stdout or ()):
                if line.endswith(_BATCH_DONE):
                    on_batch(done)
                    done += 1
                    continue
                on_log(line)
                if re.match(r"[\w.]*(Error|Exception)\b|sglang: error: ", line):
                    causes.append(line)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    return list(causes)


def _end_with_parent(folder: Path) -> None:
    """However the parent ends, kill -9 included, its end of this pipe closes."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _main(folder: Path) -> None:
    threading.Thread(target=_end_with_parent, args=[folder], daemon=True).start()
    import sglang
    import torch
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    job = json.loads((folder / "job.json").read_text())
    load_plugins()
    parser = argparse.ArgumentParser("sglang", usage=argparse.SUPPRESS)
    ServerArgs.add_cli_args(parser)
    arguments = parser.parse_args(job["server_args"])
    engine = sglang.Engine(server_args=settling_drafts(ServerArgs.from_cli_args(arguments)))
    results = []
    try:
        for batch in job["batches"]:
            ids, sampling = map(list, zip(*batch, strict=True))
            started = time.perf_counter()
            outputs = engine.generate(input_ids=ids, sampling_params=sampling)
            results.append({"seconds": time.perf_counter() - started, "outputs": outputs})
            print(_BATCH_DONE)
    finally:
        engine.shutdown()
    on_gpu = arguments.device in (None, "cuda") and torch.cuda.is_available()
    environment = {
        "device": torch.cuda.get_device_name() if on_gpu else arguments.device or "cpu",
        **{package: version(package) for package in ("sglang", "torch", "rdk-draft")},
    }
    result = {"environment": environment, "batches": results}
    (folder / "result.json").write_text(json.dumps(result, default=str))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
