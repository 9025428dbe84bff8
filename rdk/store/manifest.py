"""What a bundle's manifest.json holds. Decoding it checks every field."""

import json
import math
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from rdk import __version__
from rdk.corpus.sources import Reader
from rdk.errors import RdkError, first_line
from rdk.files import save_bytes
from rdk.heads.boosted.numbers import Boost
from rdk.logit_transform import LogitTransform
from rdk.maps.reach import Reach
from rdk.store.overwrite import sealed
from rdk.vocabulary import Vocabulary

FORMAT = 2
MANIFEST, RECORD = "manifest.json", "record.json"
SOME_TARGET, SOME_DRAFT = "MODEL", "DRAFT"  # on the hub, in place of the folders of models

Positive = Annotated[int, Meta(gt=0)]
Marks = dict[str, Annotated[list[float], Meta(min_length=8, max_length=8)]]  # see `models.marks`
Stored = TypeVar("Stored", bound=Struct)


class Models(Struct):
    target: str
    draft: str | None = None
    algorithm: str | None = None  # the drafter's kind

    def __post_init__(self) -> None:
        if (self.draft is None) != (self.algorithm is None):
            raise ValueError("a draft needs an algorithm, and an algorithm a draft")
        if self.algorithm == "EAGLE" and self.draft == self.target:  # format 1 named MTP so
            self.algorithm = "NEXTN"


class Serving(Struct):
    """What a server needs to be told, besides the models."""

    tree: Annotated[str, Meta(pattern=r"^\d+/\d+/\d+$")] | None = None  # if one was recorded
    dtype: str | None = None  # the target's own
    trust_remote_code: bool = False
    engine: str | UnsetType = UNSET  # the one that recorded, unless that was SGLang
    multi_layer: bool = False  # whether each step of a draft has an MTP layer of its own


class Text(Struct):
    sources: list[str]
    weights: list[float]
    tokens: int
    skipped: int

    @staticmethod
    def of(reader: Reader, tokens: float) -> "Text":
        return Text(reader.names, list(reader.corpus.weights), round(tokens), reader.faults.count)


class Settings(Struct):
    size: Positive
    tokens: int | UnsetType | None = UNSET
    device: str | UnsetType = UNSET
    dtype: str | UnsetType = UNSET
    engine: str | UnsetType = UNSET


class SketchSettings(Struct):
    rank: Positive
    hot: Positive
    candidates: Positive


class AffinitySettings(Struct):
    temperature: Annotated[float, Meta(gt=0)]


class HeadResult(Struct):
    bytes: Positive
    agreement: float
    retention: float | None


class Results(Struct):
    positions: int
    against: Literal["target", "full head"]
    heads: dict[str, HeadResult]

    def __post_init__(self) -> None:
        if "full" not in self.heads:
            raise ValueError("the full head is missing")


class Manifest(Struct, kw_only=True):
    format: int = FORMAT
    rdk: str = __version__
    seal: str = ""  # see `store.overwrite`
    traffic: bool = False  # whether it tells of people's requests, and so is private
    models: Models
    serving: Serving = msgspec.field(default_factory=Serving)
    data: Text
    settings: Settings
    sketch: SketchSettings | None = None
    boost: Boost | None = None
    affinity: AffinitySettings | None = None
    results: Results | None = None
    reach: Reach | None = None
    shaping: LogitTransform = LogitTransform()
    files: dict[Annotated[str, Meta(pattern=r"^\w[\w.-]*$")], str] = {}  # each one's SHA-256
    draft_marks: Marks = {}
    vocabulary: Vocabulary

    def __post_init__(self) -> None:
        size, tokens = self.vocabulary.size, self.vocabulary.tokens
        if not 0 < tokens <= size or not all(0 <= i < size for i in self.vocabulary.kept_ids()):
            raise ValueError("the vocabulary has ids outside its size")
        if (self.sketch or self.boost) and self.models.draft is None:
            raise ValueError("a fitted head needs a draft")

    @property
    def best_head(self) -> str:
        return "boosted" if self.boost else "sketch"

    def is_best_head(self, name: str) -> bool:
        """A boosted head with no additions is the sketch."""
        return name == self.best_head or (name == "sketch" and not (self.boost and self.boost.kept))


def differ(ours: Marks, theirs: Marks) -> bool:
    """Whether these are surely two drafters. Marks with no matrix in common cannot tell."""
    both = [(ours[name], theirs[name]) for name in ours.keys() & theirs.keys()]
    return any(math.dist(one, other) > 0.02 * math.hypot(*one) for one, other in both)


def read_json(path: Path, kind: type[Stored], latest: int = FORMAT) -> Stored:
    """A manifest of a bundle or of a record, of this format or an earlier one."""
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > latest:
            raise RdkError(
                f"{path.parent} is of format {content['format']}, and this RDK reads formats up "
                f"to {latest}: upgrade rdk-draft"
            )
        return msgspec.convert(content, kind)
    except RdkError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise RdkError(f"{path} is damaged, or not RDK's: {first_line(error)}") from error


def write_json(content: Struct, path: Path, *, private: bool = False) -> None:
    save_bytes(json_bytes(content), path, private=private)


def json_bytes(content: object) -> bytes:
    """Sealed, if it has a blank seal."""
    text = json.dumps(msgspec.to_builtins(content), indent=2, allow_nan=False)
    return sealed(text.encode() + b"\n")
