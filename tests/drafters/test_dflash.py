"""DFlash in `rdk build`, `compare` and `generate`."""

import pytest
import torch

from rdk.decode.decoder import Decoder
from rdk.drafters.dflash import DFlashDrafter
from rdk.drafters.pair import load_pair
from rdk.heads.full import FullHead
from rdk.heads.registry import HEADS
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource
from rdk.sampling import Sampling
from tests.support import dflash
from tests.support.decoding import PROMPTS, decoded, plain_greedy

ASKED = PROMPTS[:2], [40, 21]


@pytest.fixture(scope="module")
def target(bundles):
    return bundles("dflash").about.models.target


def decoder_of(target, draft):
    pair = load_pair(ModelSource(target), str(draft), LoadOptions.choose("cpu"))
    return Decoder(pair, pair.drafter, pair.drafter.shape, Sampling())


@torch.no_grad()
def accept_length(decoder):
    head = FullHead(decoder.drafter.output)
    runs = [list(decoder.decode(head, torch.tensor(ids), 41)) for ids in PROMPTS[:3]]
    return 120 / sum(len(run) - 1 for run in runs)


@pytest.mark.parametrize(
    ("kind", "head", "tree"),
    [
        *(("dflash", name, None) for name, entry in HEADS.items() if entry.usual),
        ("dflash", "sketch", "1/1/2"),
        ("dflash", "sketch", "9/1/10"),
        ("dflash-looping", "sketch", None),
        ("dflash-looping", "boosted", None),
    ],
)
def test_greedy_output_equals_generate(bundles, kind, head, tree):
    answers, cycles = decoded(bundles(kind), head, tree, *ASKED)
    assert answers == plain_greedy(bundles(kind), *ASKED)
    assert sum(cycles) < (40 if head in ("full", "sketch", "boosted") else 59)


@pytest.mark.parametrize("fault", ["mask", "tap", "position", "context"])
def test_the_tiny_drafter_notices_each_fault(target, tmp_path, monkeypatch, fault):
    assert accept_length(decoder_of(target, dflash.make_dflash(tmp_path))) > 3.7
    changes = {
        "mask": {"is_causal": True},
        "tap": {"dflash_config": {"mask_token_id": dflash.MASK, "target_layer_ids": [0, 1]}},
    }
    blocks, remember = DFlashDrafter.blocks, DFlashDrafter.remember
    if fault == "position":
        monkeypatch.setattr(DFlashDrafter, "blocks", lambda d, a, at, kv: blocks(d, a, at + 1, kv))
    if fault == "context":
        monkeypatch.setattr(DFlashDrafter, "remember", lambda d, x, kv: remember(d, x.flip(0), kv))
    draft = dflash.make_dflash(tmp_path, **changes.get(fault, {}))
    assert accept_length(decoder_of(target, draft)) < 3.2
