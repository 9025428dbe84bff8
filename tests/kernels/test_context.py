"""Matching and mixing: the torch reference against plain Python, and Triton against both."""

import math
import random

import pytest
import torch

from rdk import RdkError
from rdk.kernels import PICKED, fused, reference
from rdk.kernels.context import FLOOR, LONGEST, MATCHES, WINDOW, Context, History
from rdk.kernels.operands import EXCLUDED

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
both = pytest.mark.parametrize("kernels", [reference, fused], ids=["torch", "triton"])
gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def by_hand(text):
    """Each proposed token with its evidence, the best first."""
    text, found = text[-WINDOW:], []
    for place, token in enumerate(text):
        size = 0
        while size < min(LONGEST, place) and text[place - size - 1] == text[-size - 1] >= 0:
            size += 1
        if size and token >= 0:
            found.append((size, place, token))
    proposed = {}
    for size, _, token in sorted(found, reverse=True):
        if token not in proposed and len(proposed) < MATCHES:
            longest = [t for n, _, t in found if n == max(found)[0]]
            share = sum(t == token for *_, t in found) / len(found)
            proposed[token] = [math.log(size), longest.count(token) / len(longest), math.log(share)]
    return proposed


def assert_matches(matches, texts):
    for ids, evidence, text in zip(*matches, texts, strict=True):
        expected = by_hand(text)
        missing = MATCHES - len(expected)
        assert ids.tolist() == [*expected, *[-1] * missing]
        wanted = torch.tensor([*expected.values(), *[[0.0] * 3] * missing])
        torch.testing.assert_close(evidence.cpu(), wanted, atol=1e-5, rtol=1e-5)


def tensor(values, dtype=torch.long):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


@both
def test_a_worked_example(kernels):
    text = [1, 2, 3, 9, 2, 4, 1, 2, 5, 2, 4, 1, 2]  # 4 1 2 was followed by 5, and 1 2 by 3
    ids, evidence = kernels.match(Context.of(tensor([text])), 1)
    assert ids.tolist() == [[5, 3, 4, -1]]
    assert evidence[0, :3, 0].exp().round().tolist() == [4, 2, 1]
    assert evidence[0, :3, 1].tolist() == [1, 0, 0]
    assert evidence[0, :3, 2].exp().tolist() == pytest.approx([0.25, 0.25, 0.5])


@both
@pytest.mark.parametrize("depth", [0, 1, 11])
def test_each_row_sees_its_own_request_and_branch(kernels, depth):
    draw = random.Random(depth).choices
    history, texts = History(6, 7, DEVICE), {}
    for slot, length in enumerate([0, 1, 2, 40, 700, WINDOW + 900]):
        history.start(slot, draw(range(7), k=3000))  # an earlier request's
        texts[slot] = draw(range(2 if slot == 3 else 7), k=length)
        history.start(slot, texts[slot])
    slots = [5, 0, 3, 1, 4, 2]
    branches = [draw(range(7), k=depth) for _ in range(12)]
    context = history.context(tensor(slots), tensor(branches, torch.int32) if depth else None)
    rows = [texts[slots[row // 2]] + branch for row, branch in enumerate(branches)]
    assert_matches(kernels.match(context, 12), rows)


@both
def test_a_long_request_keeps_its_last_window(kernels):
    draw = random.Random(0).choices
    history, text = History(2, 50, DEVICE), draw(range(50), k=100)
    history.start(1, text)
    for count in [64, 1, 37] * 170:  # past the end of the ring
        new = draw(range(50), k=64)
        history.extend(tensor([1]), tensor([new]), tensor([count]))
        text += new[:count]
    assert len(text) > 2 * WINDOW
    assert_matches(kernels.match(history.context(tensor([1], torch.int32)), 1), [text])


@both
@pytest.mark.parametrize(("gap", "found"), [(WINDOW - 3, 2), (WINDOW - 2, -1)])
def test_how_far_back_it_looks(kernels, gap, found):
    context = Context.of(tensor([[1, 2, *[0] * gap, 1]]))
    assert kernels.match(context, 1).ids[0, 0] == found


@both
def test_image_placeholders_neither_match_nor_are_proposed(kernels):
    history, image = History(2, 100, DEVICE), [1_000_123] * 20
    history.start(0, [7, *image, 8, 7, 9, 7])
    history.start(1, [*image, 5, *image])
    ids = kernels.match(history.context(tensor([0, 1])), 2).ids
    assert ids.tolist() == [[9, -1, -1, -1], [-1] * 4]


@both
def test_states_that_do_not_fit_the_requests_are_refused(kernels):
    with pytest.raises(RdkError, match="3 states do not fit the context of 2"):
        kernels.match(Context.of(tensor([[1], [2]])), 3)


@both
def test_branches_follow_their_parents(kernels):
    first = kernels.grow(None, tensor([1, 2, 3, 4]), None)
    second = kernels.grow(first, tensor([5, 6, 7, 8]), tensor([[13, 12], [12, 10]]), 10)
    assert second.tolist() == [[2, 5], [2, 6], [4, 7], [3, 8]]
    assert kernels.grow(second, tensor([9, 8, 7, 6]), None)[2].tolist() == [4, 7, 7]


def test_mixing_raises_the_matched_tokens_and_scores_each_once():
    probs = tensor([[0.5, 0.3, 0.2, 1e-9, 0]], torch.float32)
    ids, foreign = tensor([[10, 11, 12, 13, 0]]), tensor([0] * 14 + [1], torch.int8)
    evidence = tensor([[[2, 1, -1], [1, 0, -2], [0, 0, -3], [0, 0, 0]]], torch.float32)
    matches = reference.Matches(tensor([[11, 14, 13, -1]]), evidence)
    numbers = tensor([2, 1, 0.5, 3, 0.25, 7, -0.5, -0.1], torch.float32)
    logits, new_ids = reference.mix(probs.log() + 9, ids, matches, foreign, numbers)
    scored = {i: x for i, x in zip(*new_ids.tolist(), *logits.tolist(), strict=True) if x > -1e9}
    assert int(logits.isfinite().sum()) == len(scored)
    halves = {
        10: math.log(0.5),
        12: math.log(0.2),
        11: math.log(0.3) * (1 - 0.5 - 0.2) + 1 + 1 + 3 - 0.25,
        14: FLOOR * (1 - 0.5 - 0.1) + 1 + 0.5 - 0.5 + 7,  # not scored, and foreign
        13: FLOOR * (1 - 0.5) + 1 - 0.75,  # scored, below the floor
    }
    assert scored == pytest.approx({i: 2 * x for i, x in halves.items()}, abs=1e-4)


@both
def test_a_depth_that_only_the_device_knows_and_rows_of_padding(kernels):
    history, text = History(2, 9, DEVICE), [1, 2, 3, 1, 4, 5, 2, 6]
    history.start(1, text)
    drafts = tensor([[1, 4, 8], [1, 4, 8]])  # int64, as vLLM holds them
    for depth in range(3):
        context = history.context(tensor([1, -1]), drafts, tensor(depth))
        assert_matches(kernels.match(context, 2), [text + [1, 4][:depth], [1, 4][:depth]])


def boosting(steps, lengths, seed=0):
    """Few tokens, so that there is much to match. Some are never scored, and some are foreign."""
    generator, rows = torch.Generator().manual_seed(seed), steps * len(lengths)
    history = History(len(lengths), 12, DEVICE)
    for slot, length in enumerate(lengths):
        history.start(slot, torch.randint(12, [length], generator=generator).tolist())
    logits = 2 * torch.randn(rows, 9, generator=generator)
    logits[:, -1] = -math.inf
    ids = torch.rand(rows, 12, generator=generator).argsort(1)[:, :9]
    context = history.context(tensor(range(len(lengths))), is_block=steps > 1)
    numbers = tensor([1.5, -1, 1.5, 1, 0.25, 3, -0.3, -0.1], torch.float32)
    return logits.to(DEVICE), ids.to(DEVICE), context, tensor([0, 1] * 6, torch.int8), numbers


@pytest.mark.parametrize("steps", [1, 11])
def test_the_fused_boost_is_matching_and_then_mixing(steps):
    arguments = boosting(steps, [0, 3, 2037, 2048, WINDOW - 4])
    ours, theirs = fused.boost(*arguments), reference.boost(*arguments)
    assert torch.equal(ours.top, theirs.top) and torch.equal(ours.ids, theirs.ids)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
    unboosted = arguments[1].gather(1, arguments[0].argmax(1, keepdim=True))[:, 0]
    assert steps == 1 or 0.1 < (ours.top != unboosted).float().mean() < 0.9


@both
@pytest.mark.parametrize("size", [700, 40_000])
def test_picking_keeps_each_groups_best_logit_and_its_token(kernels, size):
    products = torch.randn(2, size, device=DEVICE).bfloat16()
    products[0, 5], tokens = torch.nan, 3 * torch.arange(size, device=DEVICE)
    logits, ids = kernels.pick(products, tokens)
    products[0, 5] = EXCLUDED
    real = min(size, PICKED)
    assert torch.equal(logits[:, :real], products.gather(1, ids[:, :real] // 3).float())
    for group in (0, 5, real - 1):
        assert torch.equal(logits[:, group], products[:, group::PICKED].amax(1).float())
    assert logits[:, real:].isneginf().all() and torch.equal(
        logits.amax(1), products.amax(1).float()
    )


@gpu
@pytest.mark.parametrize("steps", [1, 15])
def test_graph_replays_follow_the_history(steps):
    logits, ids, context, *rest = boosting(steps, [10, 10, 10])
    fused.boost(logits, ids, context, *rest)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours = fused.boost(logits, ids, context, *rest)
    for seed in range(8):
        other = boosting(steps, [1500 * seed + 9, seed, 40], seed)[2]
        context.tokens.copy_(other.tokens)
        context.lengths.copy_(other.lengths)
        context.slots.copy_(other.slots.roll(seed))
        graph.replay()
        assert torch.equal(ours.top, reference.boost(logits, ids, context, *rest).top)
