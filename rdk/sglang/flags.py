"""Our server flags, and what can be checked before any process starts."""

import argparse
import logging
import os
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from rdk.errors import RdkError, first_line

logger = logging.getLogger(__name__)

SUPPORTED = ("1.0.1", "0.5.23")
_ALGORITHMS = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE")
# Each takes the draft step, or the head's weights, out of our reach.
_REFUSED = (
    "enable_nvidia_megakernel",
    "enable_dp_attention",
    "enable_dp_lm_head",
)


def _flag(metavar: str, text: str) -> Any:
    return field(default=None, metadata={"metavar": metavar, "help": text})


@dataclass(frozen=True)
class Flags:
    speculative_rdk_head: str | None = _flag(
        "DIR", "Draft with the sketch head of this RDK bundle."
    )
    speculative_rdk_method: str | None = _flag(
        "NAME",
        "Another head: full, pruned, prior, mean-row, affinity, affinity-linear, or a .py file. "
        "It takes from the bundle what other flags do not give.",
    )
    speculative_weaker_drafter_probs: str | None = _flag(
        "FILE",
        "With --speculative-token-map: spread the mass outside the map in proportion to these "
        "probabilities (the prior head).",
    )
    speculative_rdk_record: str | None = _flag(
        "DIR", "Gather the drafter's statistics here, for `rdk build --from-record`."
    )

    @staticmethod
    def take(values: dict[str, Any]) -> "Flags":
        """Remove our flags from parsed arguments or keyword arguments."""
        given = {flag.name: values.pop(flag.name, None) for flag in fields(Flags)}
        return Flags(
            **{name: os.fspath(value) for name, value in given.items() if value is not None}
        )

    def __bool__(self) -> bool:
        return self != Flags()

    def method(self, token_map: str | None) -> str | None:
        """The head that these flags ask for, or None for SGLang's own."""
        if self.speculative_rdk_method is not None:
            return self.speculative_rdk_method
        if self.speculative_rdk_head is not None:
            return "sketch"
        if self.speculative_weaker_drafter_probs is not None:
            return "prior"
        return "pruned" if token_map else None


def described() -> list[tuple[str, str, str]]:
    """Each flag, its value's name, and its help."""
    return [
        ("--" + flag.name.replace("_", "-"), flag.metadata["metavar"], flag.metadata["help"])
        for flag in fields(Flags)
    ]


def add_to(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("RDK")
    for flag, metavar, text in described():
        group.add_argument(flag, metavar=metavar, help=text)


def check_version(version: str) -> None:
    if version.partition("+")[0] not in SUPPORTED:
        raise RdkError(f"RDK supports SGLang {' and '.join(SUPPORTED)}, not {version}")


def check(flags: Flags, server: Any) -> None:
    """`server` is SGLang's resolved arguments."""
    if (algorithm := server.speculative_algorithm) == "FROZEN_KV_MTP":
        raise RdkError(
            "RDK does not support Gemma 4's drafters yet: SGLang runs them as FROZEN_KV_MTP"
        )
    if algorithm not in _ALGORITHMS:
        raise RdkError(
            f"RDK's flags need --speculative-algorithm {', '.join(_ALGORITHMS)}; not {algorithm}"
        )
    if getattr(server, "enable_multi_layer_eagle", False):
        raise RdkError(
            "RDK does not support multi-layer EAGLE yet, which SGLang turns on by itself for "
            "models with several MTP layers, such as MiMo-V2"
        )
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
    if flags.speculative_rdk_record is not None and getattr(server, "speculative_adaptive", False):
        raise RdkError(
            "--speculative-rdk-record needs a fixed draft shape, not --speculative-adaptive"
        )
    if (method := flags.method(server.speculative_token_map)) is not None:
        _check_head(flags, method, server)


def _check_head(flags: Flags, method: str, server: Any) -> None:
    from rdk.bundle import SKETCH, open_bundle, origin_of
    from rdk.heads.loading import head_class
    from rdk.workflows.checking import check as check_file
    from rdk.workflows.checking import read_model

    folder, probs = flags.speculative_rdk_head, flags.speculative_weaker_drafter_probs
    token_map, uses_map = server.speculative_token_map, head_class(method).uses_map
    if not uses_map and (token_map or probs is not None):
        raise RdkError(
            f"the {method} head takes no --speculative-token-map, and no probabilities; "
            "--speculative-rdk-method names a head that does"
        )
    if uses_map and not token_map and folder is None:
        raise RdkError(f"the {method} head needs --speculative-token-map or --speculative-rdk-head")
    if folder is not None:
        bundle, model = open_bundle(folder), server.model_path
        origin_of(bundle).check(folder, model, read_model(model, server.trust_remote_code)[1])
        built_for, algorithm = bundle.about.models.algorithm, server.speculative_algorithm
        if method == "sketch" and built_for is None:
            raise RdkError(f"{folder} has no sketch head: run `rdk build` with --draft")
        if method == "sketch" and str(built_for).replace("NEXTN", "EAGLE") != algorithm.replace(
            "NEXTN", "EAGLE"
        ):
            raise RdkError(f"{folder} was built for {built_for} drafting, not {algorithm}")
        if method == "sketch":
            bundle.file(SKETCH)

    for kind, file in (("token map", token_map and local_map(token_map)), ("probabilities", probs)):
        if file:
            verdict = check_file(
                file, server.model_path, trust_remote_code=server.trust_remote_code
            )
            if verdict.kind != kind:
                raise RdkError(f"{file} was given as the {kind}, but it holds the {verdict.kind}")
            for warning in verdict.warnings:
                logger.warning("RDK: %s: %s", file, warning)


def local_map(name: str) -> Path:
    """Like SGLang, take OWNER/REPO/FILE from the hub if there is no such path."""
    hub = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/([\w.-]+)", name)
    if hub is None or Path(name.partition("/")[0]).exists():
        return Path(name)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(hub[1], hub[2]))
    except (OSError, ValueError) as error:
        raise RdkError(f"{name} does not exist, here or on the hub: {first_line(error)}") from error
