"""The entry point. SGLang calls `register` once in each of its processes.

SGLang only logs a plugin's failure to load. Our flags are therefore added last: if anything before
that fails, SGLang refuses them as unknown, and never serves without the head that was asked for.
"""

import argparse
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from rdk.sglang import flags
from rdk.sglang.flags import Flags
from rdk.sglang.hooks import around

# ServerArgs has a fixed set of fields, but pickles underscore attributes along to its workers.
_ATTRIBUTE = "_rdk_flags"


def register() -> None:
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.server_args import ServerArgs

    around(Scheduler, "init_memory_pools", _init_memory_pools)
    around(ServerArgs, "check_server_args", _check_server_args)
    Engine.server_args_class = _WithFlags(Engine.server_args_class)
    around(ServerArgs, "from_cli_args", _from_cli_args, static=True)
    around(ServerArgs, "add_cli_args", _add_cli_args, static=True)


def _carrying(server_args: Any, given: Flags) -> Any:
    if given:
        setattr(server_args, _ATTRIBUTE, given)
    return server_args


class _WithFlags:
    """The ServerArgs class as `Engine` calls it, taking our keywords too."""

    def __init__(self, original: type) -> None:
        self._original = original

    def __call__(self, **kwargs: Any) -> Any:
        given = Flags.take(kwargs)
        return _carrying(self._original(**kwargs), given)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _add_cli_args(original: Callable[..., None], parser: argparse.ArgumentParser) -> None:
    original(parser)
    flags.add_to(parser)


def _from_cli_args(original: Callable[..., Any], args: argparse.Namespace) -> Any:
    return _carrying(original(args), Flags.take(dict(vars(args))))


def _check_server_args(original: Callable[..., None], server_args: Any) -> None:
    original(server_args)
    if given := getattr(server_args, _ATTRIBUTE, None):
        from sglang.srt.server_args import resolving_view

        flags.check(given, resolving_view(server_args), version("sglang"))


def _init_memory_pools(original: Callable[..., None], scheduler: Any) -> None:
    """Here the draft worker gets its weights, and no CUDA graph has been captured yet."""
    if not (given := getattr(scheduler.server_args, _ATTRIBUTE, None)):
        original(scheduler)
        return
    from rdk.sglang.install import installing

    with installing(given, scheduler.draft_worker):
        original(scheduler)
