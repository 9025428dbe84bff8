"""Our server flags, and the servers that cannot take them."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rdk.errors import RdkError, first_line
from rdk.heads.registry import NAMES
from rdk.serving.engine import Options
from rdk.sglang.workers.families import check_algorithm


class Flag(NamedTuple):
    name: str
    metavar: str
    help: str

    @property
    def keyword(self) -> str:
        return self.name[2:].replace("-", "_")


# By the field of `Options` that each gives.
FLAGS = {
    "bundle": Flag(
        "--speculative-rdk-head",
        "DIR",
        "Draft with the head of this RDK bundle, a folder or a hub repo; or with `auto`: one that "
        "the server fits itself.",
    ),
    "method": Flag(
        "--speculative-rdk-method",
        "NAME",
        f"The head: {NAMES}. It takes from the bundle what other flags do not give.",
    ),
    "probs": Flag(
        "--speculative-weaker-drafter-probs",
        "FILE",
        "With --speculative-token-map: spread the mass outside the map in proportion to these "
        "probabilities (the prior head).",
    ),
    "record": Flag("--speculative-rdk-record", "DIR", "Record here, for `build --from-record`."),
}
REFIT = Flag("--speculative-rdk-refit", "", "Let a bundle's head learn from the server's traffic.")
TOKEN_MAP = Flag("--speculative-token-map", "FILE", "SGLang's own: draft only the ids in this map.")
HEAD_FLAGS = {"token_map": TOKEN_MAP, **FLAGS}

# Each takes the draft step, or the head's weights, out of our reach.
_REFUSED = ("enable_nvidia_megakernel", "enable_dp_attention", "enable_dp_lm_head")


def take(values: dict[str, Any]) -> Options | None:
    """Remove our flags from parsed arguments or keyword arguments."""
    taken = {field: values.pop(flag.keyword, None) for field, flag in FLAGS.items()}
    given: dict[str, Any] = {field: os.fspath(x) for field, x in taken.items() if x is not None}
    given |= {"refit": True} if values.pop(REFIT.keyword, False) else {}
    return Options(**given) if given else None


def with_token_map(
    options: Options, name: str | None, first_ranks: Callable[[str], str] = str
) -> Options:
    """Like SGLang, take OWNER/REPO/FILE from the hub if there is no such path. `first_ranks` gives
    the commit that the first rank found."""
    hub = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/([\w.-]+)", name := os.fspath(name or ""))
    if hub is None or Path(name.partition("/")[0]).exists():
        return replace(options, token_map=name or None)
    from huggingface_hub import hf_hub_download

    try:
        commit = first_ranks(Path(hf_hub_download(hub[1], hub[2])).parent.name)
        return replace(options, token_map=hf_hub_download(hub[1], hub[2], revision=commit))
    except (OSError, ValueError) as error:
        raise RdkError(f"{name} does not exist, here or on the hub: {first_line(error)}") from error


def check(options: Options, server: Any) -> None:
    """Before any process starts. `server` is SGLang's resolved arguments."""
    from rdk.serving.chosen_head import check_files

    check_algorithm(server.speculative_algorithm)
    if getattr(server, "disaggregation_mode", "null") != "null":
        raise RdkError(
            "RDK's heads do not run under PD disaggregation: neither side can tell whether the "
            "other numbers its drafts in the same way"
        )
    if server.pp_size > 1:
        raise RdkError("RDK's heads do not run with pipeline parallelism")
    if (getattr(server, "attn_dp_size", None) or 1) > 1:
        raise RdkError("RDK's heads do not run with data-parallel attention")
    for name in _REFUSED:
        if getattr(server, name, False):
            raise RdkError(f"--{name.replace('_', '-')} would bypass RDK's head")
    options = with_token_map(options, server.speculative_token_map)
    check_files(options, server.model_path, server.trust_remote_code)
