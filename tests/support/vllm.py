"""Real vLLM. It takes long to import, so one process does that, and each engine is a fork of it."""

import json
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path

import pytest
import torch

from rdk.vllm.options import METHODS

ROOT = Path(__file__).parents[2]
ON_GPU = torch.cuda.is_available()

# What this machine needs, and nothing that a published model might.
MACHINE = dict(kv_cache_memory_bytes=256 << 20, max_model_len=256, max_num_seqs=4)
if ON_GPU:  # with vLLM's own back ends, compiler and graphs. Engines may share the card
    MACHINE |= dict(gpu_memory_utilization=0.03)
else:
    MACHINE |= dict(enforce_eager=True, compilation_config={"custom_ops": ["none"]})
# For comparing with our own decoder, token by token.
_EXACT = dict(dtype="float16" if ON_GPU else "float32", per_request_spec_decode_metrics="summary")


def set_up():
    """The environment of every process that the tests start, and the one that engines fork from."""
    standins = [str(ROOT / "tests/support/standins" / name) for name in ("vllm", "common")]
    paths = filter(None, [*standins, str(ROOT), os.environ.get("PYTHONPATH")])
    os.environ.update(
        # Without the first, vLLM opens a socket towards a public address to learn its own.
        VLLM_HOST_IP="127.0.0.1",
        VLLM_LOOPBACK_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_DISABLE_REQUEST_ID_RANDOMIZATION="1",  # the ids decide which requests are held out
        OMP_NUM_THREADS="1",
        PYTHONDONTWRITEBYTECODE="",
        PYTHONPATH=os.pathsep.join(paths),
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    )
    if not ON_GPU:
        os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind")
        os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_USE_FLASHINFER_SAMPLER="0")
        os.environ.update(VLLM_MLA_DISABLE="1")  # its prefill needs compiled attention
    forkserver.set_forkserver_preload(["tests.support.vllm_tasks"])
    forkserver.ensure_running()


def speculating(models, steps=3, **more):
    """The engine's arguments for a bundle's models."""
    spec = dict(method=METHODS[models.algorithm], num_speculative_tokens=steps, **more)
    spec |= {} if models.draft == models.target else {"model": models.draft}
    return dict(model=models.target, speculative_config=spec)


def wider(*values):
    return pytest.param(*values, marks=pytest.mark.matrix)


def as_flags(arguments):
    words = []
    for name, value in arguments.items():
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        words += ["--" + name.replace("_", "-"), text][: 1 if value is True else 2]
    return words


@dataclass
class Run:
    log: str
    result: dict | None  # None if the engine failed

    def __getitem__(self, part):
        assert self.result is not None, self.log[-8000:]
        return self.result[part]

    @property
    def accept_length(self):
        return sum(len(tokens) - 1 for tokens in self["tokens"]) / sum(self["cycles"])

    @property
    def error(self):
        assert self.result is None
        return self.log.strip().splitlines()[-1]


def run_engine(prompts, new_tokens, *, rdk=None, task="answer", **arguments):
    """Answer the prompts, lists of ids, in one batch. `new_tokens` has a length for each."""
    arguments |= {} if rdk is None else {"additional_config": {"rdk": rdk}}
    return in_fork(task, prompts, new_tokens, **MACHINE | _EXACT | arguments)


def in_fork(task, *args, **kwargs):
    """Call a function of `vllm_tasks`, by its name. It ends with all that it started."""
    with tempfile.TemporaryDirectory() as name:
        log, result = Path(name, "log"), Path(name, "result")
        work = dict(target=_work, args=[log, result, task, args, kwargs])
        (child := multiprocessing.get_context("forkserver").Process(**work)).start()
        try:
            child.join(900)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        print(text := log.read_text(errors="replace"))
        return Run(text, pickle.loads(result.read_bytes()) if result.exists() else None)


def _work(log, result, task, args, kwargs):
    os.setsid()
    with open(log, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    from tests.support import vllm_tasks

    result.write_bytes(pickle.dumps(getattr(vllm_tasks, task)(*args, **kwargs)))
