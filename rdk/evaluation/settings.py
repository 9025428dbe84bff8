"""Which heads to compare, on which maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from rdk.bundle import Bundle, statistics_of, vocabulary_of
from rdk.evaluation.results import Row
from rdk.files import StrPath
from rdk.heads.base import Head
from rdk.heads.loading import HEADS, head_class
from rdk.maps.origin import read_origin
from rdk.maps.reading import read_map
from rdk.maps.select import parse_size, select


@dataclass(frozen=True)
class Setting:
    kind: type[Head]
    hot: Tensor | None
    row: Row


def choose_settings(
    bundle: Bundle,
    heads: Sequence[str | type[Head]],
    files: Sequence[StrPath],
    sizes: Sequence[int | str],
    rankings: Sequence[str],
) -> list[Setting]:
    """The full head, then each head: once, or once for every map if it takes one."""
    vocabulary, manifest = vocabulary_of(bundle), bundle.manifest
    maps: dict[tuple[str, int], Tensor] = {}
    for file in map(Path, files):
        if origin := read_origin(file):
            origin.check(file, manifest["models"]["target"], vocabulary)
        ids = read_map(file, vocabulary.size).ids
        is_unique = sum(Path(other).name == file.name for other in files) == 1
        maps[file.name if is_unique else str(file), len(ids)] = ids
    if sizes or rankings or not files:
        statistics = statistics_of(bundle)
        for size in (
            parse_size(size, vocabulary.tokens) for size in sizes or [manifest["settings"]["size"]]
        ):
            for by in rankings or ["blend"]:
                maps[by, size] = torch.tensor(select(statistics, vocabulary, by, size))

    settings = []
    for head in dict.fromkeys(
        ["full", *(heads or _usual_heads(bundle, bool(files or sizes or rankings)))]
    ):
        kind, name = (
            (head_class(head), Path(head).stem) if isinstance(head, str) else (head, head.__name__)
        )
        if kind.uses_map:
            settings += [
                Setting(kind, hot, Row(name, by, size)) for (by, size), hot in maps.items()
            ]
        else:
            settings.append(Setting(kind, None, Row(name, None, vocabulary.size)))
    return settings


def _usual_heads(bundle: Bundle, maps_asked_for: bool) -> list[str]:
    """All that the bundle has the makings of. No map goes on an EAGLE-3 head."""
    takes_maps = maps_asked_for or bundle.manifest["models"]["algorithm"] != "EAGLE3"
    return [
        name
        for name, kind in HEADS.items()
        if bundle.manifest.get(name, True) is not None and (takes_maps or not kind.uses_map)
    ]
