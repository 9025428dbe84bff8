"""Which heads to compare, on which maps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from rdk.arguments import parse_size
from rdk.drafters.kinds import kind_named
from rdk.evaluate.filler import filler_of
from rdk.evaluate.results import Row
from rdk.files import StrPath
from rdk.heads.head import Head
from rdk.heads.registry import HEADS, head_class
from rdk.maps.checks import load_map
from rdk.maps.filler import filler_in
from rdk.maps.load import read_map
from rdk.maps.select import select
from rdk.store.bundle import MAPS, PROBS, Bundle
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
    maps: dict[tuple[str, int], tuple[Tensor, float]] = {}  # the ids, and their filler
    for name, file in named_maps(files).items():
        if origin := read_origin(file):
            origin.check(file, about.models.target, vocabulary)
        ids = read_map(file, vocabulary.size).ids
        maps[name, len(ids)] = ids, filler_in(ids.tolist())
    if sizes or rankings or not files:
        for given, by in product(sizes or [about.settings.size], rankings or ["blend"]):
            size = parse_size(given, vocabulary.tokens)
            maps[by, size] = _cut(shelf, by, size), filler_of(shelf.bundle, by, size)

    settings = []
    heads = heads or _usual_heads(shelf.bundle, maps_asked_for=bool(files or sizes or rankings))
    for head in dict.fromkeys(["full", *heads]):
        kind = head_class(head) if isinstance(head, str) else head
        name = Path(head).stem if isinstance(head, str) else head.__name__
        if kind.uses_map:
            for key, (hot, filler) in maps.items():
                settings.append(Setting(kind, hot, Row(name, *key, filler=filler)))
        else:
            settings.append(Setting(kind, None, Row(name, None, vocabulary.size)))
    return settings


def named_maps(files: Sequence[StrPath]) -> dict[str, Path]:
    """By their names, or by their paths where two have one name."""
    names = Counter(Path(file).name for file in files)
    return {file.name if names[file.name] == 1 else str(file): file for file in map(Path, files)}


def _cut(shelf: Shelf, by: str, size: int) -> Tensor:
    """A bundle that was shared without its statistics still has the maps of its own size."""
    bundle, about = shelf.bundle, shelf.bundle.about
    if not bundle.has_statistics and size == about.settings.size and MAPS.get(by) in about.files:
        return load_map(bundle.file(MAPS[by]), about.vocabulary.size)
    return torch.tensor(select(shelf.statistics, about.vocabulary, by, size))


def _usual_heads(bundle: Bundle, maps_asked_for: bool) -> list[str]:
    """All that the bundle has the makings of. No map goes on a head with rows of its own."""
    about = bundle.about
    takes_maps = maps_asked_for or not kind_named(about.models.algorithm).own_rows
    lacks = set() if bundle.has_statistics else {"affinities"}
    lacks |= set() if bundle.has_statistics or PROBS in about.files else {"weaker"}
    return [
        name
        for name, entry in HEADS.items()
        if entry.usual
        and (entry.needs is None or getattr(about, entry.needs))
        and (takes_maps or not head_class(name).uses_map)
        and lacks.isdisjoint(getattr(head_class(name), "takes", ()))
    ]
