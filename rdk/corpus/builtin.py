"""The model-written prompts that come with RDK."""

import random
from collections.abc import Iterable
from pathlib import Path

from rdk.corpus.documents import Document
from rdk.corpus.file_reader import FileReader


def builtin_prompts() -> list[Document]:
    """To calibrate on."""
    return interleaved(_read("english") + _read("languages") + _read("documents"))


def unseen_prompts() -> list[Document]:
    """To report on: they are used neither to calibrate nor to tune."""
    return _read("unseen")


def _read(name: str) -> list[Document]:
    return list(FileReader().read(Path(__file__).parent / "prompts" / f"{name}.jsonl"))


def interleaved(documents: Iterable[Document]) -> list[Document]:
    """In a seeded order in which any first few are a stratified sample of the categories."""
    shuffled = list(documents)
    random.Random(0).shuffle(shuffled)
    groups: dict[str, list[Document]] = {}
    for document in shuffled:
        groups.setdefault(document.category, []).append(document)
    spread = [(i / len(group), doc) for group in groups.values() for i, doc in enumerate(group)]
    return [document for _, document in sorted(spread, key=lambda pair: pair[0])]
