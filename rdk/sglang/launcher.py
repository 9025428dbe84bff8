"""SGLang's command line, as `serving.engine.Launcher` describes it."""

import argparse
import shlex
from collections.abc import Sequence
from dataclasses import replace

from rdk.drafters.kinds import DFLASH, MTP, TreeShape
from rdk.files import real_path
from rdk.serving.engine import Options, Told
from rdk.serving.flags import tokens_in
from rdk.sglang.flags import HEAD_FLAGS, TOKEN_MAP
from rdk.sglang.support import served_shape as served_shape
from rdk.store.bundle import MAPS, Bundle
from rdk.store.manifest import Models, Serving

NAME, JOB, MODEL_FLAG = "SGLang", "rdk.sglang.job", "--model-path"
BATCH_FLAG = "--max-running-requests"

_RENAMED = {
    "--mem-fraction": "--mem-fraction-static",
    "--cuda-graph-max-bs": "--cuda-graph-max-bs-decode",
    "--cuda-graph-bs": "--cuda-graph-bs-decode",
    "--speculative-algo": "--speculative-algorithm",
    "--speculative-draft": "--speculative-draft-model-path",
    "--disable-cuda-graph": "--disable-decode-cuda-graph --disable-prefill-cuda-graph",
    "--enable-flashinfer-allreduce-fusion": "--flashinfer-allreduce-fusion-backend auto",
    **dict.fromkeys(["--show-time-cost", "--triton-attention-reduce-in-fp32"], ""),  # did nothing
    **dict.fromkeys(["--tp", "--tensor-parallel-size"], "--tp-size"),
    **dict.fromkeys(["--dp", "--data-parallel-size"], "--dp-size"),
}


def current_spelling(server_args: Sequence[str]) -> list[str]:
    """Flags that SGLang has renamed, or no longer lets be abbreviated."""
    words = []
    for word in server_args:
        flag, equals, value = word.partition("=")
        words += (_RENAMED[flag].split() + [value] * len(equals)) if flag in _RENAMED else [word]
    return words


def read(flags: Sequence[str]) -> Told:
    known = _known(flags)
    names = tuple(flag.name for flag in HEAD_FLAGS.values())
    return Told(
        known.model_path,
        known.tokenizer_path or known.model_path,
        known.speculative_algorithm,
        known.trust_remote_code,
        next((word for word in flags if word.startswith(names)), None),
        int(batch) if (batch := known.max_running_requests or "").isdecimal() else None,
    )


def _known(flags: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--model-path", "--model", nargs="?")
    for name in ("--tokenizer-path", "--speculative-algorithm", "--tp-size", BATCH_FLAG):
        parser.add_argument(name, nargs="?")
    parser.add_argument("--context-length", nargs="?")
    parser.add_argument("--speculative-draft-model-path", "--speculative-draft-model", nargs="?")
    for name in ("--trust-remote-code", "--enable-multi-layer-eagle"):
        parser.add_argument(name, action="store_true")
    return parser.parse_known_args(current_spelling(flags))[0]


def context_length(flags: Sequence[str]) -> int | None:
    return tokens_in(_known(flags).context_length)


def sampling_flags(kind: str) -> list[str]:
    return ["--speculative-use-rejection-sampling"] * (kind in ("EAGLE", "EAGLE3", MTP))


def model_flags(models: Models, serving: Serving) -> list[str]:
    flags = ["--model-path", models.target] + ["--trust-remote-code"] * serving.trust_remote_code
    if models.draft is None or models.algorithm is None:
        return flags
    flags += ["--speculative-algorithm", models.algorithm]  # its names for the kinds are ours
    if (models.algorithm, models.draft) != (MTP, models.target):
        flags += ["--speculative-draft-model-path", models.draft]
    flags += ["--enable-multi-layer-eagle"] * serving.multi_layer
    shape = TreeShape.parse(serving.tree, models.algorithm)
    if models.algorithm == DFLASH:  # its block is one step to SGLang
        return [*flags, "--speculative-num-draft-tokens", str(shape.tokens)]
    return flags + shape.server_args()


def device_flags(kind: str, index: int | None, dtype: str | None) -> list[str]:
    values = {"--device": kind, "--base-gpu-id": index, "--dtype": dtype}
    return [word for flag, value in values.items() if value for word in (flag, str(value))]


def head_flags(options: Options, flags: Sequence[str]) -> list[str]:
    # Stock SGLang mishandles or ignores a map for other drafters, and under tensor parallelism.
    known = _known(flags)
    stock = known.speculative_algorithm == "EAGLE" and known.tp_size in (None, "1")
    stock &= known.speculative_draft_model_path not in (None, known.model_path)
    stock &= not known.enable_multi_layer_eagle
    if _is_bare_map(options) and not stock:
        options = replace(options, method="pruned")
    given = {flag.name: getattr(options, field) for field, flag in HEAD_FLAGS.items()}
    return [word for pair in given.items() if pair[1] is not None for word in pair]


def _is_bare_map(options: Options) -> bool:
    """Without opening a bundle, which may not be on the hub yet."""
    return options.bundle is None and options.head == "pruned"


def without_drafter(flags: Sequence[str]) -> list[str]:
    kept, drafting = [], False
    for word in current_spelling(flags):
        if word.startswith("--"):
            drafting = word.startswith(("--speculative-", "--enable-multi-layer-eagle"))
        kept += [] if drafting else [word]
    return kept


def serve_command(
    models: Models, serving: Serving, options: Options, more: Sequence[str] = ()
) -> str:
    flags, more = model_flags(models, serving), current_spelling(more)
    if flags == [MODEL_FLAG, _known(more).model_path]:  # the user's own flags say as much
        flags = []
    if _is_bare_map(options) and serving.dtype is None:  # format 1 did not note it
        options = replace(options, method="pruned")  # so the plugin settles it
    ours, start = head_flags(options, flags + more), ["sglang", "serve"]
    if ours[::2] == [TOKEN_MAP.name]:
        # Stock SGLang refuses a draft whose context is shorter, or whose dtype is another.
        start.insert(0, "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1")
        ours += ["--dtype", str(serving.dtype)]
    return shlex.join([*start, *flags, *ours, *more] if flags else [*start, *more, *ours])


def serve_line(bundle: Bundle) -> str:
    """With the bundle's head. If it has none, with its map and a DRAFT of the user's."""
    about, name = bundle.about, bundle.reference
    if about.sketch:
        return serve_command(about.models, about.serving, Options(name))
    folder = real_path(bundle) if "@" in name else name  # SGLang takes a repo, but no revision
    ranking = "blend" if MAPS["var"] in about.files else "freq"
    options = Options(token_map=f"{folder}/{MAPS[ranking]}")
    return serve_command(Models(about.models.target, "DRAFT", "EAGLE"), about.serving, options)
