"""The folder that --speculative-rdk-record writes. docs/bundle.md describes it."""

import os
import secrets
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from rdk.errors import RdkError
from rdk.logit_transform import LogitTransform
from rdk.output_layer import OutputLayer
from rdk.stats.calibration import Calibration
from rdk.store.fingerprint import Fingerprint
from rdk.store.manifest import (
    FORMAT,
    RECORD,
    Marks,
    Models,
    Positive,
    Serving,
    differ,
    read_json,
    write_json,
)
from rdk.store.weight_file import as_tensors, from_tensors
from rdk.tensor_files import load_tensors, save_tensors

_HEAD, _PARTS = "head.safetensors", "part-*.safetensors"


class RecordManifest(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    models: Models
    serving: Serving = msgspec.field(default_factory=Serving)
    vocab_size: Positive
    shaping: LogitTransform = LogitTransform()
    draft_marks: Marks = {}


@dataclass(frozen=True)
class Record:
    about: RecordManifest
    output: OutputLayer
    calibration: Calibration


class RecordWriter:
    """Each server writes a part of its own, so restarts and replicas add to one record."""

    def __init__(self, folder: Path, output: OutputLayer, about: RecordManifest) -> None:
        self._folder, self._output, self._about = folder.absolute(), output, about
        self._part = self._folder / f"part-{secrets.token_hex(8)}.safetensors"
        self._saved = self._unsaved = self._nothing = Calibration.empty(output.vocab_size)
        self._joined = self._join()

    def save(self, calibration: Calibration) -> None:
        """Add to the record. If that fails, the next save makes up for it."""
        self._unsaved += calibration
        # The folder may have been moved away, like a log, with all that was saved before.
        manifest = self._folder / RECORD
        if not (manifest.exists() and os.path.samestat(manifest.stat(), self._joined)):
            self._joined = self._join()
        total = (self._saved if self._part.exists() else self._nothing) + self._unsaved
        save_tensors(total.to_tensors(), self._part)
        self._saved, self._unsaved = total, self._nothing

    def _join(self) -> os.stat_result:
        """Begin the record, or check that it is this drafter's."""
        folder, output = self._folder, self._output
        if (folder / RECORD).exists():
            theirs, head = _open(folder)
            if (
                theirs.models.algorithm != self._about.models.algorithm
                or differ(theirs.draft_marks, self._about.draft_marks)
                or not Fingerprint.of(head).matches(Fingerprint.of(output))
            ):
                raise RdkError(f"{folder} holds the record of another drafter: name a new folder")
        else:
            # The engine's weights may exist nowhere else in this form, and fitting needs them.
            rows = {} if output.token_ids is None else {"token_ids": output.token_ids}
            rows |= {} if output.target is None else as_tensors(output.target.weight, "target")
            save_tensors(as_tensors(output.weight, "weight") | rows, folder / _HEAD)
            write_json(self._about, folder / RECORD)
        return (folder / RECORD).stat()


def has_traffic(folder: Path) -> bool:
    return any(folder.glob(_PARTS))


def read_record(folder: Path) -> Record:
    about, output = _open(folder)
    calibration = Calibration.empty(output.vocab_size)
    for part in sorted(folder.glob(_PARTS)):
        try:
            calibration += Calibration.from_tensors(load_tensors(part))
        except (KeyError, RuntimeError) as error:
            raise RdkError(f"{part} is damaged, or belongs to another record") from error
    if not (calibration.fit.drafter.count or calibration.rest.drafter.count):
        raise RdkError(f"{folder} has no traffic in it yet: a server saves when it is next idle")
    return Record(about, output, calibration)


def _open(folder: Path) -> tuple[RecordManifest, OutputLayer]:
    if not (folder / RECORD).is_file():
        raise RdkError(f"{folder} is not a record: it has no {RECORD}")
    about, head = read_json(folder / RECORD, RecordManifest), load_tensors(folder / _HEAD)
    if (weight := from_tensors(head, "weight")) is None:
        raise RdkError(f"{folder / _HEAD} is damaged: it has no weight")
    output = OutputLayer(weight, about.vocab_size, head.get("token_ids"), about.shaping)
    target = from_tensors(head, "target")
    return about, replace(output, target=None if target is None else OutputLayer.of(target))
