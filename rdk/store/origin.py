"""Which tokenizer a file was made for. Bare ids cannot tell, so a small file beside them does."""

import json
import warnings
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from rdk.errors import RdkError, RdkWarning
from rdk.files import file_digest, save_bytes
from rdk.store.bundle import read_bundle
from rdk.store.manifest import Manifest
from rdk.vocabulary import Vocabulary

SUFFIX = ".rdk.json"


@dataclass(frozen=True)
class Origin:
    model: str
    tokenizer: str  # its fingerprint
    vocab_size: int

    @staticmethod
    def of(about: Manifest) -> "Origin":
        return Origin(about.models.target, about.vocabulary.fingerprint, about.vocabulary.size)

    def check(self, owner: object, model: str, vocabulary: Vocabulary) -> None:
        if vocabulary.fingerprint not in ("", self.tokenizer):
            raise RdkError(
                f"{owner} was built for the tokenizer of {self.model}, not for that of {model}"
            )


def save_origin(origin: Origin | None, file: Path) -> None:
    if origin is not None:
        content = {"format": 1, **asdict(origin), "sha256": file_digest(file)}
        save_bytes(json.dumps(content, indent=2).encode() + b"\n", _beside(file))


def read_origin(file: Path) -> Origin | None:
    """From the file beside it or its bundle's manifest. Refuses a bundle's file that changed."""
    if file.is_dir():
        file /= "d2t.npy"
    with suppress(OSError, ValueError, KeyError, TypeError):
        noted = json.loads(_beside(file).read_bytes())
        if noted["sha256"] == file_digest(file):
            return Origin(noted["model"], noted["tokenizer"], noted["vocab_size"])
        message = f"{file} is damaged or was replaced: it is not what {_beside(file)} describes"
        warnings.warn(message, RdkWarning, stacklevel=2)
    try:
        bundle = read_bundle(file.parent)
    except (OSError, RdkError):
        return None
    if file.name not in bundle.about.files or not file.is_file():
        return None
    bundle.file(file.name)
    return Origin.of(bundle.about)


def _beside(file: Path) -> Path:
    return file.with_name(file.name + SUFFIX)
