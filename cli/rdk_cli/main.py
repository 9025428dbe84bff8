"""The entry point. It imports next to nothing, so that even an early Ctrl-C ends quietly."""

import os
import signal
import sys


def main() -> None:
    stopped: list[int] = []

    def stop(number: int, frame: object) -> None:
        stopped.append(number)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        _run()
    except BaseException:
        if not stopped:
            raise
        # Whatever it became on its way up: an import that is cut short fails in many ways.
        sys.exit(128 + stopped[0])


def _run() -> None:
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # closed by the shell
            setattr(sys, name, stream := open(os.devnull, "w"))  # noqa: SIM115
        stream.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    from rdk.memory import reuse_freed_memory
    from rdk_cli.app import app

    reuse_freed_memory()
    app()
