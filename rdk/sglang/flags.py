"""Our server flags, and what can be checked before any process starts."""

import argparse
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from rdk.bundle import open_bundle
from rdk.errors import RdkError
from rdk.files import require_file

SUPPORTED = ("1.0.1",)
_ALGORITHMS = ("EAGLE", "STANDALONE")


def _flag(metavar: str, text: str) -> Any:
    return field(default=None, metadata={"metavar": metavar, "help": text})


@dataclass(frozen=True)
class Flags:
    speculative_rdk_head: str | None = _flag(
        "DIR", "Draft with the sketch head of this RDK bundle."
    )
    speculative_weaker_drafter_probs: str | None = _flag(
        "FILE",
        "With --speculative-token-map: compute the full head, and spread the mass outside the map "
        "in proportion to these probabilities (RDK's prior head).",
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


def add_to(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("RDK")
    for flag in fields(Flags):
        group.add_argument("--" + flag.name.replace("_", "-"), **flag.metadata)


def check(flags: Flags, server: Any, version: str) -> None:
    """`server` is SGLang's resolved arguments."""
    if version.partition("+")[0] not in SUPPORTED:
        raise RdkError(f"RDK supports SGLang {' and '.join(SUPPORTED)}, not {version}")
    algorithm = server.speculative_algorithm
    if algorithm not in _ALGORITHMS:
        raise RdkError(
            f"RDK's flags need --speculative-algorithm {' or '.join(_ALGORITHMS)}, not {algorithm}"
        )
    if server.tp_size > 1 or server.pp_size > 1:
        raise RdkError("RDK's heads do not run with tensor or pipeline parallelism")
    if getattr(server, "enable_nvidia_megakernel", False):
        raise RdkError("--enable-nvidia-megakernel would bypass RDK's head")

    if flags.speculative_rdk_head is not None:
        if server.speculative_token_map or flags.speculative_weaker_drafter_probs is not None:
            raise RdkError(
                "--speculative-rdk-head takes the place of --speculative-token-map and "
                "--speculative-weaker-drafter-probs: give it alone"
            )
        bundle = open_bundle(flags.speculative_rdk_head)
        built_for = bundle.manifest["models"]["algorithm"]
        if built_for is None:
            raise RdkError(f"{bundle.path} has no sketch head: run `rdk build` with --draft")
        if built_for != algorithm:
            raise RdkError(f"{bundle.path} was built for a {built_for} drafter, not {algorithm}")
    elif flags.speculative_weaker_drafter_probs is not None:
        if not server.speculative_token_map:
            raise RdkError("--speculative-weaker-drafter-probs needs --speculative-token-map")
        require_file(Path(flags.speculative_weaker_drafter_probs))
