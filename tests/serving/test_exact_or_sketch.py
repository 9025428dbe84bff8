"""A server takes the exact head wherever the sketch would be no faster."""

import logging
from types import SimpleNamespace

import pytest
import torch

import rdk
from rdk.evaluate.cards import Card
from rdk.evaluate.head_time import sketch_pays
from rdk.heads.full import FullHead
from rdk.heads.sketch.setting import Setting, safe_rank
from rdk.serving.chosen_head import _choose_by_rows
from tests.support.records import states

LLAMA_8B, SMOL_360M, SMOL_135M = (128_256, 4096), (49_152, 960), (49_152, 576)


def setting(dim):
    return Setting(safe_rank(dim), 1024, 256)


def paying_rows(shape, top_only, bytes_each=2):
    arguments = Card.named("H100"), *shape, bytes_each, setting(shape[1])
    return [rows for rows in range(1, 2049) if sketch_pays(*arguments, rows, top_only)]


def test_a_sketch_pays_for_a_large_head_and_for_a_smaller_one_at_few_rows():
    assert len(paying_rows(LLAMA_8B, True)) == len(paying_rows(LLAMA_8B, False)) == 2048
    chains, trees = paying_rows(SMOL_360M, True), paying_rows(SMOL_360M, False)
    assert trees == list(range(1, len(trees) + 1)) and 8 <= len(trees) < len(chains) < 2048
    assert len(paying_rows(SMOL_360M, False, bytes_each=0.5)) < len(trees)
    assert not paying_rows(SMOL_135M, True)


class Layer(SimpleNamespace):
    """The sizes of a head on a GPU."""

    def __len__(self):
        return self.size


def chosen(shape, card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
    layer = Layer(size=shape[0], dim=shape[1], row_bytes=2 * shape[1], shard=None, device="cuda")
    _choose_by_rows(head := SimpleNamespace(output=layer), setting(shape[1]))
    return head


@pytest.mark.parametrize("card", ["NVIDIA H100 80GB HBM3", "a card of the future"])
def test_a_server_follows_that_rule_and_says_so(card, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    head, last = chosen(SMOL_360M, card, monkeypatch), paying_rows(SMOL_360M, False)[-1]
    assert f"exact head for trees and sampled drafts at {last + 1} rows" in caplog.text
    for in_graph in (True, False):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda x=in_graph: x)
        pays = [head.sketch_pays(rows, False) for rows in (1, last, last + 1)]
        assert pays == [in_graph, True, False]
    assert head.sketch_is_used and not chosen(SMOL_135M, card, monkeypatch).sketch_is_used


def test_where_the_sketch_does_not_pay_the_drafts_are_the_exact_heads():
    weight, hidden = states(4096, 99), states(32)
    head, exact = rdk.fit_head(weight), FullHead(weight)
    sketched, score = [], head.step.score
    head.step.score = lambda rows, top_only: sketched.append(len(rows)) or score(rows, top_only)
    head.sketch_pays = lambda rows, top_only: rows < 32
    assert torch.equal(head.argmax(hidden), exact.argmax(hidden))
    assert torch.equal(head.topk(hidden, 4)[1], exact.topk(hidden, 4)[1])
    head.argmax(hidden[:31])
    assert sketched == [31]
