"""Which tokenizer a file was made for. Bare ids cannot tell, so a sidecar beside them does."""

import hashlib
import json
import warnings
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from rdk.errors import RdkError, RdkWarning
from rdk.files import file_digest
from rdk.store.bundle import read_bundle
from rdk.store.manifest import Manifest, json_bytes
from rdk.store.overwrite import BLANK_SEAL
from rdk.vocabulary import Vocabulary

SUFFIX = ".rdk.json"


@dataclass(frozen=True)
class Origin:
    model: str
    tokenizer: str  # its fingerprint
    vocab_size: int
    traffic: bool = False  # whether it was cut from a bundle of people's requests

    @staticmethod
    def of(about: Manifest) -> "Origin":
        vocabulary = about.vocabulary
        return Origin(about.models.target, vocabulary.fingerprint, vocabulary.size, about.traffic)

    def check(self, owner: object, model: str, vocabulary: Vocabulary) -> None:
        if vocabulary.fingerprint not in ("", self.tokenizer):
            raise RdkError(
                f"{owner} was built for the tokenizer of {self.model}, not for that of {model}"
            )


def sidecar_of(file: Path) -> Path:
    return file.with_name(file.name + SUFFIX)


def sidecar_bytes(origin: Origin | None, content: bytes) -> bytes:
    """With no origin, it only tells that RDK wrote this content."""
    known, digest = asdict(origin) if origin else {}, hashlib.sha256(content).hexdigest()
    return json_bytes({"format": 1, **known, "sha256": digest, "seal": BLANK_SEAL})


def read_sidecar(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(noted := json.loads(sidecar_of(file).read_bytes()), dict):
            return noted
    return {}


def read_origin(file: Path) -> Origin | None:
    """From its sidecar or its bundle's manifest. Refuses a bundle's file that changed."""
    if file.is_dir():
        file /= "d2t.npy"
    with suppress(OSError, KeyError):
        noted: dict[str, Any] = {"traffic": False} | read_sidecar(file)
        origin = Origin(**{field.name: noted[field.name] for field in fields(Origin)})
        if noted["sha256"] == file_digest(file):
            return origin
        message = f"{file} is damaged or was replaced: it is not what {sidecar_of(file)} describes"
        warnings.warn(message, RdkWarning, stacklevel=2)
    try:
        bundle = read_bundle(file.parent)
    except (OSError, RdkError):
        return None
    if file.name not in bundle.about.files or not file.is_file():
        return None
    bundle.file(file.name)
    return Origin.of(bundle.about)
