"""Which family of worker SGLang starts for its arguments."""

import importlib
from typing import TYPE_CHECKING, Any

from rdk.errors import RdkError

if TYPE_CHECKING:  # arguments are checked without SGLang's workers
    from rdk.sglang.workers.drafting import Drafting

# By algorithm, once SGLang has turned NEXTN into EAGLE, or for Gemma 4 into FROZEN_KV_MTP.
_FAMILIES = {
    **dict.fromkeys(["EAGLE", "EAGLE3", "STANDALONE"], "eagle:Eagle"),
    "FROZEN_KV_MTP": "frozen_kv:FrozenKV",
    "DFLASH": "dflash:DFlash",
}
_CAUSES = {
    "UNO": "UNO drafts with the target's own logits, so another head would change the output",
    "DSPARK": "DSPARK adds a bias to the logit of every token, and so needs them all",
}


def check_algorithm(algorithm: str | None) -> None:
    if algorithm not in _FAMILIES:
        cause = f": {_CAUSES[algorithm]}" if algorithm in _CAUSES else ""
        names = "|".join([*_FAMILIES, "NEXTN"])
        raise RdkError(f"RDK needs --speculative-algorithm {names}, not {algorithm}{cause}")


def family_for(spec: Any) -> "type[Drafting]":
    """Only that family's part of SGLang is imported."""
    check_algorithm(algorithm := spec.speculative_algorithm)
    is_multi_layer = algorithm.startswith("EAGLE") and spec.enable_multi_layer_eagle
    where = "multi_layer:MultiLayer" if is_multi_layer else _FAMILIES[algorithm]
    module, name = where.split(":")
    family: type[Drafting] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return family
