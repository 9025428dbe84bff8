"""The model-written prompts that come with RDK."""

import random
from collections.abc import Callable, Iterable
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

from rdk.corpus.documents import Document
from rdk.corpus.file_reader import FileReader

Item = TypeVar("Item")


def builtin_prompts() -> list[Document]:
    """To calibrate on."""
    return interleaved(_read("english") + _read("languages") + _read("documents"))


def unseen_prompts() -> list[Document]:
    """To report on: they are used neither to calibrate nor to tune."""
    return _read("unseen")


def _read(name: str) -> list[Document]:
    return list(FileReader().read(Path(__file__).parent / "prompts" / f"{name}.jsonl"))


def interleaved(
    items: Iterable[Item], category: Callable[[Item], str] = attrgetter("category")
) -> list[Item]:
    """In a seeded order in which any first few are a stratified sample of the categories."""
    shuffled = list(items)
    random.Random(0).shuffle(shuffled)
    groups: dict[str, list[Item]] = {}
    for item in shuffled:
        groups.setdefault(category(item), []).append(item)
    spread = [(i / len(group), item) for group in groups.values() for i, item in enumerate(group)]
    return [item for _, item in sorted(spread, key=lambda pair: pair[0])]
