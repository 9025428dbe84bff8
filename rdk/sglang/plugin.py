"""The entry point. SGLang calls `register` once in each of its processes.

SGLang only logs a plugin's failure to load. So whatever could fail waits until one of our flags
is given, and then stops the start-up: SGLang never serves without the head that was asked for.
Without a flag, every hook passes on whatever it gets, so that no version of SGLang can break.
"""

import argparse
import asyncio
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from rdk.errors import RdkError
from rdk.serving.engine import Options
from rdk.serving.hooks import around
from rdk.sglang import drafts, flags, versions

# ServerArgs has a fixed set of fields, but pickles underscore attributes along to its workers.
_ATTRIBUTE = "_rdk_flags"


def register() -> None:
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.server_args import ServerArgs

    with suppress(Exception):  # `_carrying` says why, if it comes to matter
        for owner, name, hook, static in _hooks():
            around(owner, name, hook, static=static)
    Engine.server_args_class = _WithFlags(Engine.server_args_class)
    around(ServerArgs, "from_cli_args", _from_cli_args, static=True)
    around(ServerArgs, "add_cli_args", _add_cli_args, static=True)


def _hooks() -> list[tuple[type, str, Callable[..., Any], bool]]:
    """Each one's class, name and function, and whether it is static. Raises if one has no place."""
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.server_args import ServerArgs

    hooks: list[tuple[type, str, Callable[..., Any], bool]] = [
        (ModelConfig, "_config_draft_model", _config_draft_model, False),
        (ModelConfig, "from_server_args", _from_server_args, True),
        (Scheduler, "__init__", _start_scheduler, False),
        (Scheduler, "init_model_worker", _init_model_worker, False),
        (ServerArgs, "check_server_args", _check_server_args, False),
        (Engine, "shutdown", _shutdown, False),
    ]
    for owner, name, *_ in hooks:
        getattr(owner, name)
    return hooks


def settling_drafts(server_args: Any) -> Any:
    """Have a published draft start with SGLang's own head too, as it does with ours."""
    setattr(server_args, _ATTRIBUTE, _options_of(server_args))
    return server_args


def _carrying(server_args: Any, given: Options | None) -> Any:
    if given:
        with versions.trying():
            _hooks()
            setattr(server_args, _ATTRIBUTE, given)
            getattr(pickle.loads(pickle.dumps(server_args)), _ATTRIBUTE)  # as a worker gets them
    return server_args


def _options_of(owner: Any) -> Options | None:
    return getattr(getattr(owner, "server_args", owner), _ATTRIBUTE, None)


def _carrier(*args: Any, **kwargs: Any) -> Any:
    """The argument, if any, that has been through `_carrying` or `settling_drafts`."""
    return next((x for x in (*args, *kwargs.values()) if hasattr(x, _ATTRIBUTE)), None)


class _WithFlags:
    """The ServerArgs class as `Engine` calls it, taking our keywords too."""

    def __init__(self, original: type) -> None:
        self._original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = flags.take(kwargs)
        return _carrying(self._original(*args, **kwargs), given)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _add_cli_args(
    original: Callable[..., Any], parser: argparse.ArgumentParser, *a: Any, **k: Any
) -> Any:
    result = original(parser, *a, **k)
    group = parser.add_argument_group("RDK")
    for flag in flags.FLAGS.values():
        group.add_argument(flag.name, metavar=flag.metavar, help=flag.help)
    group.add_argument(flags.REFIT.name, action="store_true", help=flags.REFIT.help)
    return result


def _from_cli_args(original: Any, args: argparse.Namespace, *a: Any, **k: Any) -> Any:
    return _carrying(original(args, *a, **k), flags.take(dict(vars(args))))


def _check_server_args(original: Callable[..., Any], server_args: Any, *a: Any, **k: Any) -> Any:
    result = original(server_args, *a, **k)
    if given := _options_of(server_args):
        with versions.trying():
            from sglang.srt.server_args import resolving_view

            flags.check(given, resolving_view(server_args))
    return result


def _start_scheduler(original: Callable[..., None], scheduler: Any, *a: Any, **k: Any) -> None:
    original(scheduler, *a, **k)
    if _options_of(_carrier(*a, **k)):
        if not hasattr(scheduler, "_rdk_installed"):
            raise RdkError("SGLang loaded its models by a path that RDK does not know")
        versions.warn_if_untested()


def _init_model_worker(original: Callable[..., Any], scheduler: Any, *a: Any, **k: Any) -> Any:
    if not (given := _options_of(scheduler)):
        return original(scheduler, *a, **k)
    with versions.trying():
        from rdk.sglang.adapter import init_model_worker

        init_model_worker(partial(original, scheduler, *a, **k), scheduler, given)
    scheduler._rdk_installed = True
    return None


def _from_server_args(original: Callable[..., Any], *a: Any, **k: Any) -> Any:
    if not k.get("is_draft_model") or (server_args := _carrier(*a, **k)) is None:
        return original(*a, **k)
    with versions.trying():
        return drafts.settled(partial(original, *a, **k), original(server_args))


def _config_draft_model(original: Callable[..., Any], config: Any, *a: Any, **k: Any) -> Any:
    result = original(config, *a, **k)
    if (drafts.is_settling() or versions.is_tested()) and config.is_draft_model:
        drafts.adopt(config)
        drafts.stretch_context(config)
    return result


def _shutdown(original: Callable[..., Any], engine: Any, *a: Any, **k: Any) -> Any:
    """The scheduler is about to be killed. Flushing its cache makes it save the record."""
    given = _options_of(engine)
    if given and given.record and not getattr(engine, "_rdk_saved", False):
        engine._rdk_saved = True
        with suppress(Exception):  # nothing may stand in the way of a shutdown
            flush = asyncio.wait_for(engine.tokenizer_manager.flush_cache(), 60)
            engine.loop.run_until_complete(flush)
    return original(engine, *a, **k)
