"""vLLM's command line, as `serving.engine.Launcher` describes it."""

import argparse
import json
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rdk.drafters.kinds import MTP, SMALL, TreeShape
from rdk.errors import RdkError
from rdk.serving.engine import Options, Told
from rdk.serving.flags import tokens_in
from rdk.store.bundle import Bundle
from rdk.store.manifest import Models, Serving
from rdk.vllm.options import KEY, METHODS, entry_for, kind_of
from rdk.vllm.support import chain_for
from rdk.vllm.support import served_shape as served_shape

NAME, JOB, MODEL_FLAG = "vLLM", "rdk.vllm.job", "--model"
BATCH_FLAG = "--max-num-seqs"

_DRAFTER, _ADDITIONAL = "--speculative-config", "--additional-config"
_SHORT = {
    "-sc": _DRAFTER,
    "--spec-method": f"{_DRAFTER}.method",
    "--spec-model": f"{_DRAFTER}.model",
    "--spec-tokens": f"{_DRAFTER}.num_speculative_tokens",
}


def joined(flags: Sequence[str]) -> list[str]:
    """With each of the two JSON flags given once. vLLM would keep only the last, and drop ours."""
    others, objects = _apart(flags)
    return others + _as_words(objects)


def _as_words(objects: dict[str, Any]) -> list[str]:
    return [word for flag, own in objects.items() for word in (flag, json.dumps(own))]


def _apart(flags: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    others, objects, words = [], dict[str, Any](), iter(flags)
    for word in words:
        name, equals, text = word.partition("=")
        flag, *path = _SHORT.get(name.replace("_", "-"), name).split(".")
        if (flag := _SHORT.get(flag, flag).replace("_", "-")) not in (_DRAFTER, _ADDITIONAL):
            others.append(word)
            continue
        value: Any = text if equals else next(words, "")
        with suppress(ValueError):
            value = json.loads(value)
        if not path and not isinstance(value, dict):
            raise RdkError(f"{flag} takes a JSON object, not {value!r}")
        for key in reversed(path):
            value = {key: value}
        objects = _merged(objects, {flag: value})
    return others, objects


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def read(flags: Sequence[str]) -> Told:
    others, objects = _apart(flags)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(MODEL_FLAG, nargs="?")
    parser.add_argument("--tokenizer", nargs="?")
    parser.add_argument(BATCH_FLAG, "--max_num_seqs", nargs="?")
    parser.add_argument("--trust-remote-code", action="store_true")
    known, drafter = parser.parse_known_args(others)[0], objects.get(_DRAFTER)
    return Told(
        known.model,
        known.tokenizer or known.model,
        None if drafter is None else kind_of(drafter.get("method")) or SMALL,
        known.trust_remote_code,
        f'"{KEY}" in {_ADDITIONAL}' if objects.get(_ADDITIONAL, {}).get(KEY) else None,
        int(batch) if (batch := known.max_num_seqs or "").isdecimal() else None,
    )


def context_length(flags: Sequence[str]) -> int | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--max-model-len", "--max_model_len", nargs="?")
    return tokens_in(parser.parse_known_args(flags)[0].max_model_len)


def sampling_flags(kind: str) -> list[str]:
    return [_DRAFTER, json.dumps({"draft_sample_method": "probabilistic"})]


def model_flags(models: Models, serving: Serving) -> list[str]:
    flags = [MODEL_FLAG, models.target] + ["--trust-remote-code"] * serving.trust_remote_code
    if models.draft is None or models.algorithm is None:
        return flags
    drafter: dict[str, Any] = {"method": METHODS[models.algorithm]}
    if (models.algorithm, models.draft) != (MTP, models.target):
        drafter["model"] = models.draft
    chain = chain_for(TreeShape.parse(serving.tree, models.algorithm))
    return [*flags, _DRAFTER, json.dumps(drafter | {"num_speculative_tokens": chain.steps})]


def device_flags(kind: str, index: int | None, dtype: str | None) -> list[str]:
    """The kind of device goes with the build of vLLM that is installed."""
    values = {"--device-ids": index, "--dtype": dtype}
    return [word for flag, value in values.items() if value for word in (flag, str(value))]


def head_flags(options: Options, flags: Sequence[str]) -> list[str]:
    return [_ADDITIONAL, json.dumps({KEY: entry_for(options)})]


def without_drafter(flags: Sequence[str]) -> list[str]:
    others, objects = _apart(flags)
    return others + _as_words({flag: own for flag, own in objects.items() if flag != _DRAFTER})


def serve_command(
    models: Models, serving: Serving, options: Options, more: Sequence[str] = ()
) -> str:
    flags = [*model_flags(models, serving), *more]
    flags += head_flags(options, flags) if options != Options() else []
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(MODEL_FLAG)
    known, others = parser.parse_known_args(joined(flags))
    return shlex.join(["vllm", "serve", known.model, *others])  # it takes its model with no flag


def serve_line(bundle: Bundle) -> str:
    """With the bundle's head. If it has none, with its map and a DRAFT of the user's."""
    about, name = bundle.about, bundle.reference
    models, options = about.models, Options(name)
    if not about.sketch:
        models, options = Models(models.target, "DRAFT", "EAGLE"), Options(name, "pruned")
    return serve_command(models, about.serving, options)
