"""Which setting to serve."""

from dataclasses import dataclass

from rdk.files import file_digest
from rdk.store.bundle import Bundle
from rdk.store.manifest import MANIFEST


@dataclass(frozen=True)
class Recommendation:
    setting: str  # a row's label: "full" if nothing clearly beats the drafter's own head
    speedup: float  # over that head
    speedup_interval: tuple[float, float]
    device: str
    batch: int
    commands: dict[str, list[str]]  # for each engine, the lines to run in order


def hash_of(bundle: Bundle) -> str:
    return file_digest(bundle.path / MANIFEST)
