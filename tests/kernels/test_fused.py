"""The Triton kernels against the torch reference: on the GPU if there is one, else interpreted."""

import functools
from dataclasses import replace

import pytest
import torch

from rdk.kernels import reference
from rdk.kernels.fused import Step as TritonStep
from rdk.kernels.fused import round_block
from rdk.kernels.operands import Restored, arrange
from rdk.kernels.reference import Step as ReferenceStep
from tests.support.sketches import fitted, random_problem

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def topk(step, hidden, k):
    return step.finish(*step.score(hidden), k)


@functools.cache
def steps(size, dim, rank, hot, candidates, dtype):
    weight, hidden = random_problem(size, dim)
    weight, hidden = weight.to(DEVICE, dtype), hidden.to(DEVICE, dtype)
    hot_ids = torch.randperm(size, generator=torch.Generator().manual_seed(1))[:hot]
    operands = arrange(fitted(weight, hidden, rank), weight, hot_ids, candidates)
    return TritonStep(operands), ReferenceStep(operands), hidden


@pytest.mark.parametrize(
    ("size", "dim", "rank", "hot", "candidates", "rows", "k", "dtype"),
    [
        (300, 32, 64, 7, 8, 1, 1, torch.bfloat16),
        (2999, 100, 64, 33, 16, 3, 5, torch.float16),
        (2100, 333, 320, 64, 8, 17, 8, torch.float16),
        (33_000, 72, 128, 16, 16, 2, 10, torch.bfloat16),
        (500, 1100, 256, 20, 4, 34, 2, torch.bfloat16),
        pytest.param(49_152, 576, 320, 1024, 256, 512, 8, torch.float16, marks=gpu),
        *(
            pytest.param(128_256, 4096, 1280, 512, 128, rows, 8, torch.bfloat16, marks=gpu)
            for rows in (8, 16, 32, 64, 200)
        ),
    ],
    ids=str,
)
def test_matches_the_reference(size, dim, rank, hot, candidates, rows, k, dtype):
    fused, reference, hidden = steps(size, dim, rank, hot, candidates, dtype)
    hidden = hidden[:rows]
    logits, ids = fused.score(hidden)
    exact = (hidden.double() @ fused.operands.weight.double().T).gather(1, ids)
    torch.testing.assert_close(logits.double(), exact, atol=1e-3, rtol=1e-4)
    # Sums in another order can round a component of z the other way, which moves a last pick.
    expected_ids = reference.score(hidden)[1]
    assert (ids[:, hot:, None] == expected_ids[:, None, hot:]).any(2).float().mean() > 0.98
    assert torch.equal(ids[:, :hot], expected_ids[:, :hot])
    assert len(fused.operands.sketch.projection) % 64 == 0  # or cuBLAS would be slow

    probs, top = topk(fused, hidden, k)
    expected = logits.softmax(-1).topk(k)
    torch.testing.assert_close(probs, expected.values, atol=1e-6, rtol=1e-4)
    assert torch.equal(top, ids.gather(1, expected.indices))
    assert torch.equal(fused.argmax(logits, ids), top[:, 0])


@pytest.mark.parametrize("rows", [3, 17])
def test_a_fit_of_half_the_rank_takes_the_room_of_a_wider_one(rows):
    weight, hidden = (x.to(DEVICE, torch.float16) for x in random_problem(700, 256))
    wide, narrow = (fitted(weight, hidden, rank) for rank in (256, 128))
    hot, hidden = torch.arange(8), hidden[:rows]
    for step in (TritonStep, ReferenceStep):
        held = step(arrange(wide, weight, hot, 16))
        held.take(arrange(narrow, weight, hot, 16, room=256).tensors())
        alone = step(arrange(narrow, weight, hot, 16)).score(hidden)[1]
        assert (held.score(hidden)[1] == alone).float().mean() > 0.98
        assert (step(arrange(wide, weight, hot, 16)).score(hidden)[1] == alone).float().mean() < 0.9


@pytest.mark.parametrize(
    ("size", "dim", "rank", "candidates", "rows"),
    [(2100, 48, 192, 32, 9), pytest.param(49_152, 576, 512, 256, 300, marks=gpu)],
)
def test_the_top_only_path_skips_what_the_reference_skips(size, dim, rank, candidates, rows):
    fused, reference, hidden = steps(size, dim, rank, 33, candidates, torch.float16)
    (logits, ids), expected = (step.score(hidden[:rows], True) for step in (fused, reference))
    every, every_id = fused.score(hidden[:rows])
    scored = logits.isfinite()
    assert 0 < scored[:, 33:].float().mean() < 0.9 and scored[:, :33].all()
    assert (scored == expected[0].isfinite()).float().mean() > 0.99
    assert torch.equal(logits[scored], every[scored]) and torch.equal(ids[scored], every_id[scored])
    assert (fused.argmax(logits, ids) == fused.argmax(every, every_id)).float().mean() > 0.99


@pytest.mark.parametrize(
    ("own", "size", "dim", "their_dim", "start"),
    [
        (100, 700, 48, 72, 0),
        (300, 1500, 130, 64, 900),
        pytest.param(32_000, 128_256, 4096, 4096, 0, marks=gpu),
    ],
)
def test_restored_rows_are_rescored_from_the_targets(own, size, dim, their_dim, start):
    torch.manual_seed(0)
    weight, hidden = (x.to(DEVICE, torch.bfloat16) for x in random_problem(own, dim))
    theirs = torch.randn(size, their_dim).to(weight)
    bridge = (2 * torch.randn(their_dim + 1, dim) / (dim * their_dim) ** 0.5).to(weight)
    rows = torch.randperm(size, device=DEVICE)
    borrowed = theirs[rows[own:]].float() @ bridge[:-1].float() + bridge[-1]
    whole, offset = torch.cat([weight.float(), borrowed]), torch.tensor(0.5, device=DEVICE)
    restored = Restored(theirs, start, bridge, offset)
    operands = arrange(
        fitted(whole, hidden, 64), weight, torch.arange(9), 32, rows + start, restored
    )
    exact = hidden[:5].float() @ whole.T + offset * (torch.arange(size, device=DEVICE) >= own)
    scored = [step(operands).score(hidden[:5]) for step in (TritonStep, ReferenceStep)]
    for logits, ids in scored:
        places = rows.argsort()[ids - start]
        assert (places[:, 9:] >= own).any() and (places[:, 9:] < own).any()
        torch.testing.assert_close(logits, exact.gather(1, places), atol=2e-3, rtol=1e-3)
    assert (scored[0][1][:, :, None] == scored[1][1][:, None]).any(2).float().mean() > 0.97


def test_many_rows_equal_the_same_rows_alone():
    fused, _, hidden = steps(300, 32, 64, 7, 4, torch.float16)
    together, alone = topk(fused, hidden[:131], 2), topk(fused, hidden[128:131], 2)
    assert torch.equal(together[1][128:], alone[1])
    torch.testing.assert_close(together[0][128:], alone[0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes with numpy
@pytest.mark.parametrize("which", [0, 1], ids=["triton", "torch"])
def test_nan_and_inf_give_distinct_real_ids_and_spare_other_rows(which):
    *both, hidden = steps(2999, 100, 64, 33, 16, torch.float16)
    bad = hidden[:6].clone()
    bad[0], bad[1], bad[2], bad[3, 5], bad[4] = torch.nan, torch.inf, -torch.inf, torch.inf, 6e4
    probs, ids = topk(both[which], bad, 40)
    assert ids.min() >= 0 and ids.max() < 2999
    assert all(len(set(row)) == 40 for row in ids.tolist())
    assert probs.isfinite().all()
    assert torch.equal(ids[5], topk(both[which], hidden[:6], 40)[1][5])
    best = both[which].argmax(*both[which].score(torch.cat([bad, hidden[:3]]), top_only=True))
    assert best.min() >= 0 and best.max() < 2999 and best[5] == ids[5, 0]


@pytest.mark.parametrize("which", [0, 1], ids=["triton", "torch"])
def test_fewer_cold_tokens_than_candidates_gives_the_full_softmax(which):
    *both, hidden = steps(40, 32, 64, 35, 64, torch.float16)
    step, hidden = both[which], hidden[:2]
    assert step.operands.reach == 40
    expected = (hidden.float() @ step.operands.weight.float().T).softmax(-1).topk(40)
    probs, ids = topk(step, hidden, 40)
    assert torch.equal(ids, expected.indices)
    torch.testing.assert_close(probs, expected.values, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("which", [0, 1], ids=["triton", "torch"])
def test_a_sure_token_still_scores_below_its_parent_in_a_tree(which):
    *both, hidden = steps(300, 32, 64, 7, 8, torch.float16)
    assert 0.9999 < topk(both[which], 1000 * hidden[:1], 1)[0] < 1


@pytest.mark.parametrize("which", [0, 1], ids=["triton", "torch"])
def test_no_rows(which):
    *both, hidden = steps(300, 32, 64, 7, 8, torch.float16)
    assert [tensor.shape for tensor in topk(both[which], hidden[:0], 3)] == [(0, 3), (0, 3)]


def test_the_launchers_refuse_what_the_kernels_would_misread():
    fused, _, hidden = steps(300, 32, 64, 7, 8, torch.float16)
    operands, (logits, ids) = fused.operands, fused.score(hidden[:2])
    for weight in (
        operands.weight.T.contiguous().T,
        operands.weight.float(),
        operands.weight[:, :16],
    ):
        with pytest.raises(ValueError, match=r"must be|do not fit"):
            TritonStep(replace(operands, weight=weight)).score(hidden[:2])
    for wrong in ((logits.half(), ids, 1), (logits, ids[:1], 1), (logits, ids, 99)):
        with pytest.raises(ValueError, match="cannot take the top"):
            fused.finish(*wrong)
    assert torch.equal(fused.score(hidden[:4:2])[1], fused.score(hidden[:4])[1][::2])


@gpu
def test_graph_replays_follow_their_input():
    fused, _, hidden = steps(49_152, 576, 320, 1024, 256, torch.float16)
    static = hidden[:8].clone()
    topk(fused, static, 8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture fails at any host sync
        probs, ids = topk(fused, static, 8)
    for rows in hidden[:400].split(8):
        static.copy_(rows)
        graph.replay()
        expected = topk(fused, rows, 8)
        assert torch.equal(probs, expected[0]) and torch.equal(ids, expected[1])


def test_the_size_of_a_state_changes_no_candidate():
    fused, _, hidden = steps(300, 32, 64, 7, 8, torch.bfloat16)
    sizes = torch.tensor([2.0**-9, 1, 2.0**9], device=DEVICE, dtype=hidden.dtype)
    ids = fused.score(hidden[:1] * sizes[:, None])[1]
    assert torch.equal(ids[0], ids[1]) and torch.equal(ids[1], ids[2])


@pytest.mark.parametrize("count", [1, 300])
def test_rounding_matches_the_reference(count):
    torch.manual_seed(0)
    ours, feedback = torch.randn(32, count, device=DEVICE), torch.randn(40, 40, device=DEVICE) / 8
    theirs, feedback = ours.clone(), feedback[8:, 8:]
    errors = round_block(ours, feedback)
    torch.testing.assert_close(errors, reference.round_block(theirs, feedback), atol=1e-5, rtol=0)
    assert torch.equal(ours, theirs) and set(ours.flatten().tolist()) == {-1.5, -0.5, 0.5, 1.5}
