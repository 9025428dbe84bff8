"""A few seconds of a server's traffic, as a record stores them, and their statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rdk.stats.calibration import Calibration
from rdk.stats.moments import Moments
from rdk.stats.statistics import Statistics

# "tokens" and their "counts". With any states, a row for each in "hidden", in its lesson's "ids",
# "matches", "evidence" and "held_out", and in "set_aside": whether its whole request is held out.
Entry = dict[str, Tensor]
_COLUMNS = ("hidden", "ids", "matches", "evidence", "held_out", "set_aside")


def entry_of(batches: Sequence[Mapping[str, Tensor]], counts: Mapping[int, int]) -> Entry:
    """Of lessons as `serving.tap` gives them. In their own order, they would spell the answers."""
    tokens = sorted(counts)
    entry = {"tokens": tokens, "counts": [counts[token] for token in tokens]}
    tensors = {name: torch.tensor(values, dtype=torch.long) for name, values in entry.items()}
    if not batches:
        return tensors
    columns = {name: torch.cat([own[name] for own in batches]) for name in batches[0]}
    columns["set_aside"] = columns["requests"] % 6 == 2  # so two requests are enough for a build
    (generator := torch.Generator()).seed()
    order = torch.randperm(len(columns["ids"]), generator=generator)
    unlabelled = columns["ids"] < 0  # their matches are left over from other states
    columns["matches"][unlabelled], columns["evidence"][unlabelled] = -1, 0
    return tensors | {name: columns[name][order] for name in _COLUMNS}


def calibration_of(entries: Sequence[Entry], vocab_size: int, seed: int) -> Calibration:
    whole = Calibration.empty(vocab_size)
    for entry in entries:
        known = (entry["tokens"] >= 0) & (entry["tokens"] < vocab_size)
        whole.fit.counts.index_add_(0, entry["tokens"][known], entry["counts"][known])
    if not (entries := [entry for entry in entries if "hidden" in entry]):
        return whole
    columns = {name: torch.cat([entry[name] for entry in entries]) for name in _COLUMNS}
    hidden, aside = columns.pop("hidden").nan_to_num(0, 0, 0), columns.pop("set_aside")
    ids, held = columns["ids"], columns.pop("held_out")
    keys = torch.rand(len(ids), generator=torch.Generator().manual_seed(seed))

    def with_states(statistics: Statistics, rows: Tensor) -> Statistics:
        return replace(statistics, drafter=Moments.joint(hidden[rows], torch.float32))

    whole = replace(whole, fit=with_states(whole.fit, ~aside), rest=with_states(whole.rest, aside))
    if aside.any():
        whole = replace(
            whole, held_out=whole.held_out.adding(key=keys[aside], hidden=hidden[aside])
        )
    columns |= dict(key=keys, hidden=hidden, ids=ids[:, None], probs=torch.ones(len(ids), 1))
    for held_out in (False, True):
        if (rows := (ids >= 0) & (held == held_out)).any():
            whole = whole.with_lessons(held_out, **{k: x[rows] for k, x in columns.items()})
    return whole
