"""Which heads to compare, on which maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from rdk.arguments import parse_size
from rdk.drafters.kinds import kind_named
from rdk.evaluate.results import Row
from rdk.files import StrPath
from rdk.heads.head import Head
from rdk.heads.registry import HEADS, head_class
from rdk.maps.load import read_map
from rdk.maps.select import select
from rdk.store.manifest import Manifest
from rdk.store.materials import Shelf
from rdk.store.origin import read_origin


@dataclass(frozen=True)
class Setting:
    kind: type[Head]
    hot: Tensor | None
    row: Row


def choose_settings(
    shelf: Shelf,
    heads: Sequence[str | type[Head]],
    files: Sequence[StrPath],
    sizes: Sequence[int | str],
    rankings: Sequence[str],
) -> list[Setting]:
    """The full head, then each head: once, or once for every map if it takes one."""
    about, vocabulary = shelf.bundle.about, shelf.bundle.about.vocabulary
    maps: dict[tuple[str, int], Tensor] = {}
    for file in map(Path, files):
        if origin := read_origin(file):
            origin.check(file, about.models.target, vocabulary)
        ids = read_map(file, vocabulary.size).ids
        is_unique = sum(Path(other).name == file.name for other in files) == 1
        maps[file.name if is_unique else str(file), len(ids)] = ids
    if sizes or rankings or not files:
        for given, by in product(sizes or [about.settings.size], rankings or ["blend"]):
            size = parse_size(given, vocabulary.tokens)
            maps[by, size] = torch.tensor(select(shelf.statistics, vocabulary, by, size))

    settings = []
    heads = heads or _usual_heads(about, maps_asked_for=bool(files or sizes or rankings))
    for head in dict.fromkeys(["full", *heads]):
        kind = head_class(head) if isinstance(head, str) else head
        name = Path(head).stem if isinstance(head, str) else head.__name__
        if kind.uses_map:
            settings += [Setting(kind, hot, Row(name, *key)) for key, hot in maps.items()]
        else:
            settings.append(Setting(kind, None, Row(name, None, vocabulary.size)))
    return settings


def _usual_heads(about: Manifest, maps_asked_for: bool) -> list[str]:
    """All that the bundle has the makings of. No map goes on a head with rows of its own."""
    takes_maps = maps_asked_for or not kind_named(about.models.algorithm).own_rows
    return [
        name
        for name, entry in HEADS.items()
        if entry.usual
        and (entry.needs is None or getattr(about, entry.needs))
        and (takes_maps or not head_class(name).uses_map)
    ]
