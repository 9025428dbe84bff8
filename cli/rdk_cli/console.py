"""What every command shares: safe output, progress, and errors without tracebacks."""

import functools
import json
import logging
import re
import shutil
import time
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from textwrap import TextWrapper

import typer
from rich import progress as bars
from rich.console import Console

from rdk import RdkError, RdkWarning
from rdk.errors import first_line
from rdk.markup import one_line
from rdk.printing import printable
from rdk.progress import Progress
from rdk_cli.tables import fitted

# Users' text stays text: no markup, no emoji codes, and no line broken inside a path.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def say(text: object = "", end: str = "\n") -> None:
    out.print(printable(text), end=end)


def begin(what: str) -> None:
    """A first line, before the seconds that torch takes to import."""
    err.print(printable(f"{what}..."), style="dim")


def warn(message: object) -> None:
    err.print(printable(f"warning: {message}"), style="yellow")


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))


def width() -> int:
    """In a pipe or a file, lines are as long as they need, unless COLUMNS says otherwise."""
    return shutil.get_terminal_size((10_000, 24)).columns


def show_facts(facts: Mapping[str, str], indent: int) -> None:
    """Each after its name. A path or a hash is never broken, so that it can be copied."""
    wrapper = TextWrapper(width(), break_long_words=False, break_on_hyphens=False)
    for name, fact in facts.items():
        wrapper.initial_indent, wrapper.subsequent_indent = name.ljust(indent), " " * indent
        say(wrapper.fill(one_line(fact)))


def show_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], left: Container[int] = (0,)
) -> None:
    lines = [[one_line(cell) for cell in row] for row in (header, *rows)]
    for table in fitted(lines, left, width()):
        Console(width=width(), height=24).print(table)


class _Notes(logging.Handler):
    """What the library logs, such as the layout that it found in the data."""

    def emit(self, record: logging.LogRecord) -> None:
        err.print(printable(record.getMessage()), style="dim")


_NOTES = _Notes()


@contextmanager
def reporting() -> Iterator[None]:
    """Show warnings, each once, and errors as single lines."""
    shown, log = functools.cache(warn), logging.getLogger("rdk.corpus")
    log.setLevel(logging.INFO)
    log.addHandler(_NOTES)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RdkWarning)
        warnings.showwarning = lambda message, *details, **more: shown(str(message))
        try:
            yield
        except BrokenPipeError:  # whoever read the output has stopped
            raise
        except (RdkError, OSError, MemoryError, RuntimeError) as error:
            # torch reports that memory ran out as a RuntimeError, in each device's own words.
            no_memory = re.search("out of memory|allocate memory|bad_alloc", str(error))
            if isinstance(error, RuntimeError) and not no_memory:
                raise
            cause: object = error
            if isinstance(error, MemoryError | RuntimeError):
                cause = f"out of memory: {first_line(error)}"
            err.print(printable(f"error: {cause}"), style="red")
            raise typer.Exit(1) from error


@contextmanager
def showing_progress(what: str) -> Iterator[Progress]:
    """Bars on a terminal; in a log, a line every half minute."""
    begin(what)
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
            left = (task.elapsed or 0) * ((total or 0) / done - 1)
            more = f" of {total:,}, about {left:.0f} s left" if total else ""
            err.print(f"{stage}: {done:,}{more}")

    try:
        yield update
    finally:
        if err.is_terminal:
            display.stop()
