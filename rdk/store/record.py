"""The folder that --speculative-rdk-record writes. docs/bundle.md describes it."""

import hashlib
import os
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from msgspec import structs

from rdk.errors import RdkError, RdkWarning
from rdk.files import file_digest, make_private, make_private_folder, save_bytes
from rdk.logit_transform import LogitTransform
from rdk.output_layer import OutputLayer
from rdk.stats.calibration import Calibration
from rdk.stats.traffic import Entry
from rdk.store.fingerprint import Fingerprint
from rdk.store.manifest import (
    RECORD,
    Marks,
    Models,
    Positive,
    Serving,
    differ,
    read_json,
    write_json,
)
from rdk.store.record_parts import add_entry, read_traffic, traffic_files
from rdk.store.weight_file import as_tensors, from_tensors
from rdk.tensor_files import load_tensors, safetensors_bytes

_FORMAT, _HEAD = 3, "head.safetensors"


class RecordManifest(msgspec.Struct, kw_only=True):
    format: int = _FORMAT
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


class OtherRecord(RdkError):
    """The folder is in use for something else."""


class RecordWriter:
    """Restarts and replicas add to one record. All of it is its owner's alone."""

    def __init__(self, folder: Path, output: OutputLayer, about: RecordManifest) -> None:
        self.folder, self._output, self.about = folder.absolute(), output, about
        self._joined = self._join()

    def append(self, entry: Entry) -> None:
        # The folder may have been moved away, like a log, with all that was saved before.
        manifest = self.folder / RECORD
        if not (manifest.exists() and os.path.samestat(manifest.stat(), self._joined)):
            self._joined = self._join()
        add_entry(entry, self.folder)

    def _join(self) -> os.stat_result:
        """Begin the record, or check that it is this drafter's."""
        folder = self.folder
        if (folder / RECORD).exists():
            self._check(*_open(folder))
        else:
            self._begin()
        for file in (folder / RECORD, folder / _HEAD, *traffic_files(folder)):
            with suppress(OSError):  # an earlier release left them open to all
                make_private(file)
        return (folder / RECORD).stat()

    def _check(self, theirs: RecordManifest, head: OutputLayer) -> None:
        if (
            theirs.models.algorithm != self.about.models.algorithm
            or differ(theirs.draft_marks, self.about.draft_marks)
            or not Fingerprint.of(head).matches(Fingerprint.of(self._output))
        ):
            raise OtherRecord(
                f"{self.folder} holds the record of another drafter: name a new folder"
            )
        if theirs.format < _FORMAT:  # an earlier release would overlook the files that we add
            with suppress(OSError, RdkError):
                write_json(
                    structs.replace(theirs, format=_FORMAT), self.folder / RECORD, private=True
                )

    def _begin(self) -> None:
        """The engine's weights may exist nowhere else in this form, and fitting needs them."""
        output, file = self._output, self.folder / _HEAD
        rows = {} if output.token_ids is None else {"token_ids": output.token_ids}
        rows |= {} if output.target is None else as_tensors(output.target.weight, "target")
        head = safetensors_bytes(as_tensors(output.weight, "weight") | rows)
        # The very same head is that of a replica that is just starting, or of one that was killed.
        if file.exists() and file_digest(file) != hashlib.sha256(head).hexdigest():
            raise OtherRecord(f"{file} is no part of a record, and is kept: name a new folder")
        make_private_folder(self.folder)
        save_bytes(head, file, private=True)
        write_json(self.about, self.folder / RECORD, private=True)


def has_traffic(folder: Path) -> bool:
    return bool(traffic_files(folder))


def vocab_size_of(folder: Path) -> int:
    return _about(folder).vocab_size


def read_record(folder: Path) -> Record:
    """With a warning for each file of its traffic that is left out."""
    about, output = _open(folder)
    calibration, _, left_out = read_traffic(folder, output.vocab_size, output.dim)
    if not (calibration.fit.drafter.count or calibration.rest.drafter.count):
        raise RdkError(next(iter(left_out), f"{folder} has no traffic in it yet"))
    for sentence in left_out:
        warnings.warn(f"a part of the record is left out: {sentence}", RdkWarning, stacklevel=2)
    return Record(about, output, calibration)


def _about(folder: Path) -> RecordManifest:
    if not (folder / RECORD).is_file():
        raise RdkError(f"{folder} is not a record: it has no {RECORD}")
    return read_json(folder / RECORD, RecordManifest, _FORMAT)


def _open(folder: Path) -> tuple[RecordManifest, OutputLayer]:
    about, head = _about(folder), load_tensors(folder / _HEAD)
    if (weight := from_tensors(head, "weight")) is None:
        raise RdkError(f"{folder / _HEAD} is damaged: it has no weight")
    output = OutputLayer(weight, about.vocab_size, head.get("token_ids"), about.shaping)
    target = from_tensors(head, "target")
    return about, replace(output, target=None if target is None else OutputLayer.of(target))
