"""Token ids as trainers prepare them, with the masks that say which ones the model wrote."""

from itertools import compress
from typing import Any

from rdk.corpus.fields import Fields, is_ids

MASKS = ("loss_mask", "completion_mask", "assistant_masks", "labels")
_NO_LOSS = -100  # the label of a position that is not trained on

Row = tuple[tuple[int, ...], tuple[bool, ...] | None]


def read_rows(record: Fields, key: str) -> list[Row]:
    """The ids without their padding, and their mask if there is one."""
    rows, path = record.take(key)
    record.take("text", kind=str)  # speculators keeps the ids decoded beside them
    columns = {name: record.take(name, kind=list)[0] for name in (*MASKS, "attention_mask")}
    batch = _rows(rows)
    masks = {name: _rows(column) for name, column in columns.items() if column is not None}
    if not all(is_ids(ids) or ids == [] for ids in batch):
        raise record.visit.error(f"{path!r} holds neither text, messages nor token ids")
    for name, mask in masks.items():
        if [len(row) for row in mask] != [len(ids) for ids in batch]:
            raise record.visit.error(
                f"{name} is not as long as {path}: --ignore {name} leaves it out"
            )
    return [
        _row(ids, {name: mask[i] for name, mask in masks.items()}, record)
        for i, ids in enumerate(batch)
    ]


def _rows(value: list[Any]) -> list[list[Any]]:
    """SpecForge keeps each row as a batch of one."""
    return value if value and all(isinstance(row, list) for row in value) else [value]


def _row(ids: list[int], masks: dict[str, list[Any]], record: Fields) -> Row:
    for name, mask in masks.items():
        if name != "labels" and not all(flag in (0, 1) for flag in mask):
            raise record.visit.error(f"{name} is not a mask of 0 and 1: --ignore {name} drops it")
    kind = next((name for name in MASKS if name in masks), "")
    written = _labelled(ids, masks[kind], record) if kind == "labels" else masks.get(kind)
    if (real := masks.get("attention_mask")) is not None:
        ids, written = list(compress(ids, real)), written and list(compress(written, real))
    return tuple(ids), None if written is None else tuple(map(bool, written))


def _labelled(ids: list[int], labels: list[Any], record: Fields) -> list[bool]:
    for aligned in (labels, [_NO_LOSS, *labels[:-1]]):  # some trainers shift them beforehand
        if all(label in (token, _NO_LOSS) for token, label in zip(ids, aligned, strict=True)):
            return [label != _NO_LOSS for label in aligned]
    raise record.visit.error("the labels are not the ids or -100: --ignore labels leaves them out")
