"""The format in which a config's `quantization_config` says that a linear layer is stored."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from typing import Any, NamedTuple

from rdk.errors import RdkError

HEAD = "lm_head"
_STEMS = ("", "model.", "model.language_model.", "language_model.model.", "language_model.")
_LEFT_OUT = (
    "ignore",
    "ignored_layers",
    "exclude_modules",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
)


class Format(NamedTuple):
    name: str
    bytes: float  # for each weight, with its share of the scales
    is_served: bool = True  # whether RDK can serve a head that is stored so


PLAIN = Format("16 bits", 2)  # engines run a float32 checkpoint so too
# By a part of what their makers call them. The first that fits counts.
_NAMED = {
    "mxfp4": Format("MXFP4", 17 / 32, False),
    "mxfp8": Format("MXFP8", 33 / 32, False),
    "fp4": Format("NVFP4", 9 / 16),
    **dict.fromkeys(["w4a", "int4"], Format("AWQ", 0.52, False)),
    "fp8": Format("fp8", 1),
    **dict.fromkeys(["w8a", "int8"], Format("int8", 1)),
}


class Formats:
    def __init__(self, model: str, stated: Any) -> None:
        try:
            self._rules = [(_Patterns(own), form) for own, form in _rules(stated)] if stated else []
        except (AttributeError, LookupError, TypeError, re.error) as error:
            raise RdkError(f"cannot read the quantization_config of {model}: {error!r}") from error

    def of(self, module: str) -> Format:
        """`module` is `HEAD`, or a path such as "layers.5.mlp.up_proj"."""
        paths = [stem + module for stem in _STEMS]
        return next((form for own, form in self._rules if any(map(own.match, paths))), PLAIN)


class _Patterns:
    """Each is a regular expression after "re:", or else a name or glob for a run of a path's parts.
    Some configs name every expert of every layer."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names = {*patterns}
        loose = [name[3:] for name in self._names if name.startswith("re:")]
        globs = (name for name in self._names if "*" in name and not name.startswith("re:"))
        loose += [
            r"(.*\.)?" + fnmatch.translate(glob + end) for glob in globs for end in ("", ".*")
        ]
        self._loose = [re.compile(pattern) for pattern in loose]

    def match(self, path: str) -> bool:
        parts = path.split(".")
        runs = {".".join(parts[i:j]) for i, j in combinations(range(len(parts) + 1), 2)}
        return bool(runs & self._names) or any(pattern.match(path) for pattern in self._loose)


def _rules(stated: Mapping[str, Any]) -> Iterator[tuple[Iterable[str], Format]]:
    """The first that matches a layer counts."""
    method = str(stated.get("quant_method")).lower()
    yield [name for key in _LEFT_OUT for name in stated.get(key) or ()], PLAIN
    if layers := stated.get("quantized_layers"):  # ModelOpt's mixed precision
        for name in {layer["quant_algo"] for layer in layers.values()}:
            yield [path for path, own in layers.items() if own["quant_algo"] == name], _named(name)
    elif method.startswith("modelopt") and stated.get("quant_algo"):
        yield ["*"], _named(stated["quant_algo"])
    elif "config_groups" in stated:
        groups = [group for group in stated["config_groups"].values() if group.get("weights")]
        for group in sorted(groups, key=lambda group: "Linear" in group["targets"]):
            targets = ["*" if target == "Linear" else target for target in group["targets"]]
            yield targets, _of_scheme(group["weights"])
    else:
        yield [] if stated.get(HEAD) else [HEAD], PLAIN  # the other makers leave it out unasked
        if bits := stated.get("bits") or 4 * stated.get("load_in_4bit", 0):
            yield ["*"], Format(f"{method} in {bits} bits", bits / 8 + _scales(stated), False)
        else:
            named = _named("int8" if stated.get("load_in_8bit") else method)
            yield ["experts" if method == "mxfp4" else "*"], named


def _named(name: str) -> Format:
    if found := next((form for part, form in _NAMED.items() if part in name.lower()), None):
        return found
    raise LookupError(f"RDK does not know the format {name}")


def _of_scheme(weights: Mapping[str, Any]) -> Format:
    bits = weights["num_bits"]
    if weights.get("type") != "float":
        is_served = bits in (4, 8) and weights.get("actorder") not in ("group", True)
        return Format(f"int{bits}", bits / 8 + _scales(weights), is_served)
    if weights.get("strategy") == "block":
        return Format("fp8 by block", 1, False)  # neither engine loads such a head
    return _named(f"{'mx' * (weights.get('group_size') == 32)}fp{bits}")


def _scales(scheme: Mapping[str, Any]) -> float:
    return 2 / group if (group := scheme.get("group_size") or 0) > 0 else 0
