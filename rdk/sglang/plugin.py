"""The entry point. SGLang calls `register` once in each of its processes.

SGLang only logs a plugin's failure to load. So whatever could fail waits until one of our flags
is given, and then stops the start-up: SGLang never serves without the head that was asked for.
"""

import argparse
import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any

from rdk.serving.engine import Options
from rdk.serving.hooks import around
from rdk.sglang import drafts, flags

# ServerArgs has a fixed set of fields, but pickles underscore attributes along to its workers.
_ATTRIBUTE = "_rdk_flags"


def register() -> None:
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.server_args import ServerArgs

    if version("sglang").partition("+")[0] in flags.SUPPORTED:
        from sglang.srt.configs.model_config import ModelConfig
        from sglang.srt.managers.scheduler import Scheduler

        around(ModelConfig, "_config_draft_model", _config_draft_model)
        around(ModelConfig, "from_server_args", _from_server_args, static=True)
        around(Scheduler, "init_model_worker", _init_model_worker)
        around(ServerArgs, "check_server_args", _check_server_args)
        around(Engine, "shutdown", _shutdown)
    # Last: had anything above failed, SGLang would refuse our flags as unknown.
    Engine.server_args_class = _WithFlags(Engine.server_args_class)
    around(ServerArgs, "from_cli_args", _from_cli_args, static=True)
    around(ServerArgs, "add_cli_args", _add_cli_args, static=True)


def settling_drafts(server_args: Any) -> Any:
    """Have a published draft start with SGLang's own head too, as it does with ours."""
    setattr(server_args, _ATTRIBUTE, _options_of(server_args))
    return server_args


def _carrying(server_args: Any, given: Options | None) -> Any:
    if given:
        flags.check_version(version("sglang"))
        setattr(server_args, _ATTRIBUTE, given)
    return server_args


def _options_of(owner: Any) -> Options | None:
    return getattr(getattr(owner, "server_args", owner), _ATTRIBUTE, None)


class _WithFlags:
    """The ServerArgs class as `Engine` calls it, taking our keywords too."""

    def __init__(self, original: type) -> None:
        self._original = original

    def __call__(self, **kwargs: Any) -> Any:
        given = flags.take(kwargs)
        return _carrying(self._original(**kwargs), given)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _add_cli_args(original: Callable[..., None], parser: argparse.ArgumentParser) -> None:
    original(parser)
    group = parser.add_argument_group("RDK")
    for flag in flags.FLAGS.values():
        group.add_argument(flag.name, metavar=flag.metavar, help=flag.help)
    group.add_argument(flags.REFIT.name, action="store_true", help=flags.REFIT.help)


def _from_cli_args(original: Callable[..., Any], args: argparse.Namespace) -> Any:
    return _carrying(original(args), flags.take(dict(vars(args))))


def _check_server_args(original: Callable[..., None], server_args: Any) -> None:
    original(server_args)
    if given := _options_of(server_args):
        from sglang.srt.server_args import resolving_view

        flags.check(given, resolving_view(server_args))


def _init_model_worker(original: Callable[..., None], scheduler: Any) -> None:
    if given := _options_of(scheduler):
        from rdk.sglang.adapter import init_model_worker

        init_model_worker(original, scheduler, given)
    else:
        original(scheduler)


def _from_server_args(
    original: Callable[..., Any], server_args: Any, *args: Any, **kwargs: Any
) -> Any:
    if not (kwargs.get("is_draft_model") and hasattr(server_args, _ATTRIBUTE)):
        return original(server_args, *args, **kwargs)
    return drafts.settled(partial(original, server_args, *args, **kwargs), original(server_args))


def _config_draft_model(original: Callable[..., None], config: Any) -> None:
    original(config)
    if config.is_draft_model:
        drafts.adopt(config)
        drafts.stretch_context(config)


def _shutdown(original: Callable[..., None], engine: Any) -> None:
    """The scheduler is about to be killed. Flushing its cache makes it save the record."""
    given = _options_of(engine)
    if given and given.record and not getattr(engine, "_rdk_saved", False):
        engine._rdk_saved = True
        with suppress(Exception):  # nothing may stand in the way of a shutdown
            flush = asyncio.wait_for(engine.tokenizer_manager.flush_cache(), 60)
            engine.loop.run_until_complete(flush)
    original(engine)
