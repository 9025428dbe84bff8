"""The folder that --speculative-rdk-record writes. docs/bundle.md describes it."""

import json
import secrets
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rdk.errors import RdkError, first_line
from rdk.files import load_tensors, save_bytes, save_tensors
from rdk.heads.fingerprint import Fingerprint
from rdk.logits import Shaping
from rdk.models.drafter import OutputLayer
from rdk.stats.gather import Gathered

FORMAT = 1
_MANIFEST = "record.json"
_HEAD = "head.safetensors"


@dataclass(frozen=True)
class Record:
    models: dict[str, str]
    output: OutputLayer
    gathered: Gathered


class RecordWriter:
    """Each server writes a part of its own, so restarts and replicas add to one record."""

    def __init__(self, folder: Path, output: OutputLayer, models: dict[str, str]) -> None:
        self._part = folder / f"part-{secrets.token_hex(8)}.safetensors"
        if (folder / _MANIFEST).exists():
            manifest, earlier = _open(folder)
            same_kind = manifest["models"]["algorithm"] == models["algorithm"]
            if not (
                same_kind and Fingerprint.of(earlier.weight).matches(Fingerprint.of(output.weight))
            ):
                raise RdkError(f"{folder} holds the record of another drafter: name a new folder")
            return
        # The engine's weights may exist nowhere else in this form, and fitting needs them.
        rows = {} if output.token_ids is None else {"token_ids": output.token_ids}
        save_tensors({"weight": output.weight, **rows}, folder / _HEAD)
        manifest = {
            "format": FORMAT,
            "models": models,
            "vocab_size": output.vocab_size,
            "shaping": asdict(output.shaping),
        }
        save_bytes(json.dumps(manifest, indent=2).encode() + b"\n", folder / _MANIFEST)

    def save(self, gathered: Gathered) -> None:
        save_tensors(gathered.to_tensors(), self._part)


def read_record(folder: Path) -> Record:
    manifest, output = _open(folder)
    parts = sorted(folder.glob("part-*.safetensors"))
    if not parts:
        raise RdkError(f"{folder} has no traffic in it yet: a server saves when it is next idle")
    gathered = (Gathered.from_tensors(load_tensors(part)) for part in parts)
    return Record(manifest["models"], output, sum(gathered, Gathered.empty(output.vocab_size)))


def _open(folder: Path) -> tuple[dict[str, Any], OutputLayer]:
    if not (folder / _MANIFEST).is_file():
        raise RdkError(f"{folder} is not a record: it has no {_MANIFEST}")
    head = load_tensors(folder / _HEAD)
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        newer = manifest["format"] > FORMAT
        output = OutputLayer(
            head["weight"],
            manifest["vocab_size"],
            head.get("token_ids"),
            Shaping(**manifest["shaping"]),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise RdkError(f"{folder} is a damaged record: {first_line(error)}") from error
    if newer:
        raise RdkError(f"{folder} is a record of format {manifest['format']}: upgrade rdk-draft")
    return manifest, output
