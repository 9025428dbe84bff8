"""An engine's HTTP server, which is frozen while another has its turn."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from experiments.served.models import CONTEXT
from rdk.drafters.outline import Outline
from rdk.serving.engine import AUTO, Options, launcher_of
from rdk.store.manifest import Models, Serving

CLIENTS = 64  # at most
_TOKENS, _TOKEN_BYTES = 36_000, 124 << 10  # of the KV cache
# Only what lets several servers share a card. SGLang's own limit is 48 requests.
_SHARING = {
    "sglang": {
        "--context-length": CONTEXT,
        "--max-running-requests": CLIENTS,
        "--max-total-tokens": _TOKENS,
        "--mem-fraction-static": 0.97,
    },
    "vllm": {
        "--max-model-len": CONTEXT,
        "--max-num-seqs": CLIENTS,
        "--kv-cache-memory-bytes": _TOKENS * _TOKEN_BYTES,
        "--gpu-memory-utilization": 0.02,
    },
}
_COMMANDS = {"sglang": ["sglang.launch_server"], "vllm": ["vllm.entrypoints.cli.main", "serve"]}
# Without these, each engine opens a socket towards a public address to learn its own.
_LOOPBACK = dict.fromkeys(["SGLANG_HOST_IP", "VLLM_HOST_IP"], "127.0.0.1")


class Setup(NamedTuple):
    drafter: str
    steps: int
    head: str  # "stock" or "auto"

    @staticmethod
    def parse(text: str) -> "Setup":
        drafter, steps, head = text.split(":")
        return Setup(drafter, int(steps), head)

    def __str__(self) -> str:
        return f"{self.drafter}:{self.steps}:{self.head}"


class Server:
    def __init__(self, engine: str, target: Path, setup: Setup, log: Path, more: list[str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.engine, self.setup, self.log = engine, setup, log
        self.url, self.age = f"http://127.0.0.1:{port}", 0.0  # the seconds of its turns so far
        flags = [*_flags(engine, target, setup), "--host", "127.0.0.1", "--port", str(port), *more]
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *_COMMANDS[engine], *flags],
                env=os.environ | _LOOPBACK | {"VLLM_NO_USAGE_STATS": "1"},
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    @contextmanager
    def turn(self) -> Iterator[None]:
        """An idle server spins, or refits, and would disturb the one that is being timed."""
        self.signal(signal.SIGCONT)
        started = time.monotonic()
        yield
        self.age += time.monotonic() - started
        self.signal(signal.SIGSTOP)

    def signal(self, number: int) -> None:
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def refitting(self) -> tuple[float, int]:
        """The CPU seconds that RDK's own process has taken so far, and the bytes that it holds."""
        facts = [own.as_dict(["cmdline", "cpu_times", "memory_info"]) for own in self._processes()]
        ours = [own for own in facts if "rdk.serving.host" in " ".join(own["cmdline"] or ())]
        seconds = sum(own["cpu_times"].user for own in ours)
        return seconds, sum(own["memory_info"].rss for own in ours)

    def gpu_bytes(self) -> int:
        query = [
            "nvidia-smi",
            "--query-compute-apps=pid,used_memory",
            "--format=csv,noheader,nounits",
        ]
        rows = [line.split(",") for line in subprocess.check_output(query, text=True).splitlines()]
        own = {process.pid for process in self._processes()}
        return sum(int(mebibytes) << 20 for pid, mebibytes in rows if int(pid) in own)

    def _processes(self) -> Sequence[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            first = psutil.Process(self.process.pid)
            return [first, *first.children(recursive=True)]
        return []


def _flags(engine: str, target: Path, setup: Setup) -> list[str]:
    launcher, draft = launcher_of(engine), str(target.with_name(setup.drafter))
    models = Models(str(target), draft, Outline.of(str(target), draft).kind)
    flags = launcher.model_flags(models, Serving(f"{setup.steps}/1/{setup.steps + 1}"))
    if setup.head == AUTO:
        flags += launcher.head_flags(Options(AUTO), flags)
    elif engine == "vllm" and models.algorithm == "EAGLE":  # which vLLM alone cannot load
        flags += ["--additional-config", json.dumps({"rdk": {}})]
    flags += [word for pair in _SHARING[engine].items() for word in map(str, pair)]
    return flags[1:] if engine == "vllm" else flags  # it takes its model with no flag
