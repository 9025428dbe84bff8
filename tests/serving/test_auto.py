"""A head that fits, audits and refits itself, in an engine that the tests drive by hand."""

import logging
import operator
import threading
from dataclasses import replace

import pytest
import torch

import rdk
from rdk.heads.full import FullHead
from rdk.heads.head import top_tokens
from rdk.kernels import reference
from rdk.kernels.context import Context, History
from rdk.models.source import ModelSource
from rdk.output_layer import OutputLayer
from rdk.serving import refit
from rdk.serving.chosen_head import check_files
from rdk.serving.engine import Cycle, Options
from rdk.serving.room import KEPT
from rdk.serving.tap import Tap
from rdk.store.record import read_record
from tests.support.decoding import decoder_for
from tests.support.mock_engine import MockEngine

AUTO, SIZE, DIM = Options("auto"), 16384, 256


@pytest.fixture(scope="module")
def output():
    weight = torch.randn(SIZE, DIM, generator=torch.Generator().manual_seed(0))
    return OutputLayer.of(weight)


def traffic(language, count, seed=0):
    """Each language's states fill 16 directions of their own."""
    noise = torch.randn(count, DIM, generator=torch.Generator().manual_seed(seed))
    return noise * torch.where(torch.arange(DIM) // 16 == language, 1, 0.02)


def agreement(head, language, scale=1):
    states = traffic(language, 512, seed=99)
    wanted = top_tokens(FullHead(head.weight), states)
    return float((top_tokens(head, scale * states) == wanted).float().mean())


def test_fit_head_needs_no_states_gains_from_them_and_ignores_their_size(output):
    blind, seeing = (rdk.fit_head(output.weight, s) for s in (None, traffic(0, 2048)))
    assert 0.6 < agreement(blind, 0) < 0.97 < 0.995 < agreement(seeing, 0)
    assert seeing.bytes_per_step < 0.2 * 2 * SIZE * DIM
    for head in (blind, seeing):
        assert agreement(head, 0, 2**-7) == agreement(head, 0) == agreement(head, 0, 2**7)


@pytest.mark.parametrize(
    ("states", "message"),
    [
        (torch.ones(9, 3), "of width 256"),
        (torch.ones(9, DIM, dtype=torch.long), "float states"),
        (torch.full((9, DIM), torch.nan), "NaN"),
        (torch.ones(9, DIM), "two different states"),
        (torch.ones(0, DIM), "two different states"),
    ],
)
def test_fit_head_refuses_states_that_it_cannot_use(output, states, message):
    with pytest.raises(rdk.RdkError, match=message):
        rdk.fit_head(output.weight, states)


def test_it_learns_in_place_and_recovers_when_the_traffic_turns(
    output, caplog, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    engine = MockEngine(AUTO, output)
    head, held = engine.head, engine.head.step.tensors()
    addresses = [x.data_ptr() for x in held if not x.is_mkldnn]  # oneDNN hides its own
    assert agreement(head, 0) < 0.97
    for count in (10_240, 512):
        engine.serve(traffic(0, count, count))
        engine.rest()
    assert agreement(head, 0) > 0.995 > 0.9 > agreement(head, 1)
    assert engine.status()["agreement"] > 0.99 and "fallen" not in caplog.text

    seen = []
    for seed, count in enumerate((512, 512, 2048, 512)):
        engine.serve(traffic(1, count, seed))
        engine.rest()
        seen.append(engine.status()["agreement"])
    assert "has fallen" in caplog.text and min(seen) < 0.9 < 0.96 < seen[-1]
    assert agreement(head, 1) > 0.99
    assert all(map(operator.is_, held, head.step.tensors()))
    assert addresses == [x.data_ptr() for x in head.step.tensors() if not x.is_mkldnn]
    assert engine.status()["refits"]["failed"] == 0 and not list(tmp_path.iterdir())


def test_cycles_go_on_during_a_refit_and_its_memory_is_bounded(output, monkeypatch):
    began, go_on, sizes, fit = threading.Event(), threading.Event(), [], refit.quick_fit

    def slow(layer, states, *more):
        sizes.append(len(states))
        began.set()
        assert go_on.wait(120)
        return fit(layer, states, *more)

    engine = MockEngine(AUTO, output)
    monkeypatch.setattr(refit, "quick_fit", slow)
    engine.serve(traffic(0, 512))
    assert began.wait(60)
    engine.serve(traffic(0, 2 * KEPT))
    assert not engine.status()["refits"]["taken"]
    go_on.set()
    engine.rest()
    assert engine.status()["refits"]["taken"] >= 1 and 0.7 * KEPT < max(sizes) <= KEPT


def test_a_refit_that_is_worse_or_fails_changes_nothing(output, monkeypatch, caplog):
    engine, fit = MockEngine(Options("auto", "sketch"), output), refit.quick_fit
    engine.serve(traffic(0, 1024))
    engine.rest()
    before, taken = engine.head.probs(traffic(0, 8)), engine.status()["refits"]["taken"]

    def out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def misled(layer, states, *more):
        return fit(layer, traffic(3, 2048), *more)

    for outcome, fitting in (("worse", misled), ("failed", out_of_memory)):
        monkeypatch.setattr(refit, "quick_fit", fitting)
        engine.serve(traffic(0, 1024, 1))
        engine.rest()
        assert engine.status()["refits"][outcome] and engine.status()["refits"]["taken"] == taken
        assert torch.equal(engine.head.probs(traffic(0, 8)), before)
    assert "could not refit its head, and keeps it: OutOfMemoryError" in caplog.text


def test_a_restart_begins_from_the_record(output, tmp_path):
    options = replace(AUTO, record=str(tmp_path))
    first = MockEngine(options, output)
    first.serve(traffic(0, 4096))
    first.flush()
    again = MockEngine(options, output)
    assert again.status()["refits"]["taken"] == 1 and agreement(again.head, 0) > 0.995


def test_a_head_that_cannot_refit_is_audited_and_warns(bundles, caplog):
    bundle = bundles("eagle")
    layer = decoder_for(bundle.path).drafter.output
    engine = MockEngine(Options(str(bundle.path), "pruned"), layer, models=bundle.about.models)
    hot = torch.isin(torch.arange(len(layer)), engine.head.hot)
    caplog.set_level(logging.INFO)
    for rows, expected in ((layer.weight[hot], 1), (layer.weight[~hot], 0)):
        assert "fallen" not in caplog.text
        for _ in range(16 if expected else 2):
            engine.serve(rows[:512])
            engine.rest()
        assert engine.status()["agreement"] == expected
    assert caplog.text.count("has fallen") == 1 and "Build it again" in caplog.text
    assert "the pruned head agrees with the exact one at 100.0%" in caplog.text


def test_an_engine_that_drafts_around_the_head_is_stopped(output):
    with pytest.raises(rdk.RdkError, match="does not go through RDK's head"):
        MockEngine(AUTO, output, probe=lambda states: False)
    with pytest.raises(rdk.RdkError, match="drafts without RDK's head"):
        MockEngine(AUTO, output, bypasses=True).serve(traffic(0, 32))


@pytest.mark.parametrize("options", [Options("auto", "pruned"), Options(refit=True)])
def test_only_a_fitted_head_can_refit(options, tiny):
    with pytest.raises(rdk.RdkError, match="only these heads"):
        check_files(options, ModelSource(str(tiny.target)))


def test_a_bundle_in_a_folder_called_auto_is_still_a_bundle(bundles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert AUTO.learns
    (tmp_path / "auto").symlink_to(bundles("eagle").path)
    assert not AUTO.learns


def test_lessons_follow_the_branch_that_the_target_accepted():
    tap, history = Tap(OutputLayer.of(torch.ones(50, 1)), 3, 2), History(4, 50, torch.device("cpu"))

    def cycle(names, slots, tokens, counts, firsts):
        slots, tokens, counts = map(torch.tensor, (slots, tokens, counts))
        history.extend(slots, tokens, counts)
        tap.on_states(0, torch.tensor(firsts)[:, None, None], None)
        return tap.lessons(Cycle(names, tokens, counts, history.context(slots)))

    history.start(1, [7, 8, 9, 5, 7])
    history.start(3, [4, 4])
    assert cycle(["a"], [1], [[8, 0, 0, 0]], [1], [100.0])["ids"].tolist() == [-1] * 3
    # Request b is new, and comes first. Request a has 9 and 5 accepted, in its second rows.
    tap.on_states(
        1, torch.tensor([[[1.0], [2]], [[3], [4]]]), torch.tensor([[[4], [6]], [[2], [9]]])
    )
    branches = torch.tensor([[[6, 1], [6, 2]], [[9, 9], [9, 5]]])
    tap.on_states(2, torch.tensor([[[5.0], [6]], [[7], [8]]]), branches)
    got = cycle(["b", "a"], [3, 1], [[4, 3, 6, 1], [9, 5, 7, 0]], [2, 3], [200.0, 300])
    assert got["ids"].tolist() == [-1, 3, -1, 9, 5, 7]
    assert got["hidden"][got["ids"] >= 0, 0].tolist() == [1, 100, 4, 8]
    for row, end in ((3, 6), (4, 7), (5, 8)):
        alone = reference.match(Context.of(torch.tensor([[7, 8, 9, 5, 7, 8, 9, 5][:end]])), 1)
        assert got["matches"][row, 0] == got["ids"][row]
        assert torch.equal(got["evidence"][row], alone.evidence[0])


@pytest.mark.parametrize("ahead", [0, 1, 3])
def test_a_chains_lessons_pair_each_state_with_the_token_that_it_drafted_for(ahead):
    """Each state holds its draft's number, its request and its step. Requests swap their rows."""
    tap, history = (
        Tap(OutputLayer.of(torch.ones(9, 3)), 3, 1, ahead),
        History(2, 9, torch.device("cpu")),
    )
    for cycle, requests in enumerate([[0, 1], [1, 0]]):
        states = [[[cycle + (n < ahead), r, n] for n in range(3)] for r in requests]
        tap.on_states(0, torch.tensor(states).float(), None)
        slots, tokens = torch.tensor(requests), torch.tensor([[5, 6, 7, 8], [4, 3, 0, 0]])
        history.extend(slots, tokens, counts := torch.tensor([4, 2]))
        lessons = tap.lessons(
            Cycle(list(map(str, requests)), tokens, counts, history.context(slots))
        )
        if cycle == 0:  # nobody saw the steps that ran before it
            assert (lessons["ids"].view(2, 3)[:, :ahead] == -1).all()
    assert lessons["ids"].tolist() == [5, 6, 7, 4, 3, -1]
    assert lessons["hidden"].tolist() == [[1, r, n] for r in (1, 0) for n in range(3)]


def test_a_record_of_two_requests_has_one_to_fit_on_and_one_held_out(output, tmp_path):
    class Two(MockEngine):
        REQUESTS = 2

    engine = Two(Options(record=str(tmp_path)), output)
    engine.serve(traffic(0, 40))
    engine.flush()
    calibration = read_record(tmp_path).calibration
    assert calibration.fit.drafter.count == len(calibration.held_out) == 20
