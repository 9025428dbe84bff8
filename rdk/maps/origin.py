"""Which tokenizer a file was made for. Bare ids cannot tell, so a small file beside them does."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from rdk.errors import RdkError
from rdk.files import save_bytes
from rdk.models.vocabulary import Vocabulary

SUFFIX = ".rdk.json"


@dataclass(frozen=True)
class Origin:
    model: str
    tokenizer: str  # its fingerprint
    vocab_size: int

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
    """From the file beside it or its bundle's manifest, if they describe it as it is now."""
    if file.is_dir():
        file /= "d2t.npy"
    with suppress(OSError, ValueError, KeyError, TypeError):
        noted = json.loads(_beside(file).read_bytes())
        if noted["sha256"] == file_digest(file):
            return Origin(noted["model"], noted["tokenizer"], noted["vocab_size"])
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((file.parent / "manifest.json").read_bytes())
        if manifest["files"][file.name] == file_digest(file):
            vocabulary = manifest["vocabulary"]
            return Origin(
                manifest["models"]["target"], vocabulary["fingerprint"], vocabulary["size"]
            )
    return None


def file_digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _beside(file: Path) -> Path:
    return file.with_name(file.name + SUFFIX)
