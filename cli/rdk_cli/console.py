"""What every command shares: safe output, progress, and errors without tracebacks."""

import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich import progress as bars
from rich.console import Console

from rdk import RdkError, RdkWarning
from rdk.progress import Progress

# Users' text stays text: no markup, no emoji codes, and no line broken inside a path.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """With the characters that a terminal would obey spelt out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(text: object = "") -> None:
    out.print(printable(text))


@contextmanager
def reporting() -> Iterator[None]:
    """Show RDK's warnings and errors as single lines."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", RdkWarning)
        warnings.showwarning = lambda message, *details, **more: err.print(
            printable(f"warning: {message}"), style="yellow"
        )
        try:
            yield
        except (RdkError, OSError) as error:
            err.print(printable(f"error: {error}"), style="red")
            raise typer.Exit(1) from error


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """Bars on a terminal; in a log, a line every half minute."""
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=err,
        speed_estimate_period=3600,  # work comes in bursts, batch by batch
        disable=not err.is_terminal,
    )
    tasks: dict[str, bars.Task] = {}
    logged = time.monotonic()

    def update(stage: str, done: int, total: int | None) -> None:
        nonlocal logged
        if stage not in tasks:
            display.start()  # not before: downloads draw bars of their own
            display.add_task(stage, total=total)
            tasks[stage] = display.tasks[-1]
        task = tasks[stage]
        display.update(task.id, completed=done, total=total)
        if not err.is_terminal and done and time.monotonic() - logged > 30:
            logged = time.monotonic()
            left = f" of {total:,}, about {(task.elapsed or 0) * (total / done - 1):.0f} s left" if total else ""
            err.print(f"{stage}: {done:,}{left}")

    try:
        yield update
    finally:
        if err.is_terminal:
            display.stop()
