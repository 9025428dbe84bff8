"""Heavy work beside a server, in a process of its own.

In a thread, it would take Python's lock from the scheduler hundreds of times in each cycle.
"""

import copyreg
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from subprocess import PIPE, Popen
from typing import IO, Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from rdk.errors import RdkError, first_line
from rdk.memory import release_freed_memory, reuse_freed_memory

Resident = TypeVar("Resident")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_THREADS = 4  # at most, and no more than a quarter of the cores
_PIPE = 1 << 20  # bytes. A reader takes Python's lock once for each time that it fills


def in_thread(work: Callable[[], Result]) -> Future[Result]:
    """Unlike an executor's thread, this one does not hold up the process's exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="rdk", daemon=True).start()
    return future


class HostProcess(Generic[Resident]):
    """It holds one object, with its tensors on the CPU, and ends whenever this process does."""

    def __init__(self, resident: Resident, beside: torch.device) -> None:
        # Beside an accelerator it gets only idle cores. A server on the CPU leaves none.
        niceness = 0 if beside.type == "cpu" else 19
        self._process = Popen(
            [sys.executable, "-P", "-c", _START.format(niceness, __name__)],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=PIPE,
            stdout=PIPE,
            pipesize=_PIPE,
            process_group=0,  # a terminal's Ctrl-C is the server's to handle
        )
        self.close = weakref.finalize(self, _end, self._process)
        self._unsent = [resident]

    def call(
        self,
        function: Callable[Concatenate[Resident, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Wait for `function(resident, ...)` there."""
        requests, replies = cast(tuple[IO[bytes], ...], (self._process.stdin, self._process.stdout))
        try:
            if self._unsent:
                _send(self._unsent.pop(), requests)
            _send((function, args, kwargs), requests)
            result, failure = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self.close()
            raise RdkError(f"RDK's process ended with status {self._process.returncode}") from error
        if failure:
            raise RdkError(failure)
        return cast(Result, result)


# Importing torch is the first heavy work, and whatever is printed must stay out of the replies.
_START = "import os; os.nice({}); out = os.dup(1); os.dup2(2, 1); import {} as h; h.serve(out)"


def _end(process: Popen[bytes]) -> None:
    process.kill()
    process.wait()


def serve(out: int) -> None:
    reuse_freed_memory()
    torch.set_num_threads(min(max(len(os.sched_getaffinity(0)) // 4, 1), _THREADS))
    torch.set_grad_enabled(False)
    requests: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        with suppress(EOFError):
            while True:
                requests.put(pickle.load(sys.stdin.buffer))

    in_thread(listen).add_done_callback(lambda heard: os._exit(heard.exception() is not None))
    resident = requests.get()
    with open(out, "wb") as replies:
        while True:
            _send(_answer(resident, *requests.get()), replies)
            release_freed_memory()


def _answer(resident: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, str]:
    try:
        return function(resident, *args, **kwargs), ""
    except Exception as error:
        return None, described(error)


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: " * (not isinstance(error, RdkError)) + first_line(error)


def _send(content: object, pipe: IO[bytes]) -> None:
    pickler = pickle.Pickler(pipe, 5)
    pickler.dispatch_table = copyreg.dispatch_table | {Tensor: _in_place}
    pickler.dump(content)
    pipe.flush()


def _in_place(tensor: Tensor) -> tuple[Any, ...]:
    """torch's own pickling would copy the bytes twice, and hold Python's lock meanwhile."""
    content: Any = tensor.contiguous().view(-1).view(torch.uint8).numpy() if tensor.numel() else b""
    return _tensor, (pickle.PickleBuffer(content), tensor.dtype, tensor.shape)


def _tensor(content: bytearray, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return (
        torch.frombuffer(content, dtype=dtype).view(shape)
        if content
        else torch.empty(shape, dtype=dtype)
    )
