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
from rdk.output_layer import OutputLayer
from rdk.serving import refit
from rdk.serving.chosen_head import check_files
from rdk.serving.engine import Options
from rdk.serving.room import KEPT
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


def test_fit_head_needs_no_states_is_smaller_with_them_and_ignores_their_size(output):
    blind, seeing = (rdk.fit_head(output.weight, s) for s in (None, traffic(0, 2048)))
    assert min(agreement(blind, 0), agreement(blind, 1), agreement(seeing, 0)) > 0.995
    assert seeing.bytes_per_step < min(0.2 * 2 * SIZE * DIM, 0.7 * blind.bytes_per_step)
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
    head, held = engine.head, engine.head.step.operands.tensors()
    addresses = [x.data_ptr() for x in held]
    assert head.setting.rank == DIM and agreement(head, 1) > 0.995
    for count in (4096, 2048):
        engine.serve(traffic(0, count, count))
        engine.rest()
    assert head.setting.rank == engine.status()["rank"] == DIM // 2
    assert agreement(head, 0) > 0.995 > 0.9 > agreement(head, 1)
    assert engine.status()["agreement"] > 0.99 and "fallen" not in caplog.text

    seen = []
    for seed, count in enumerate((512, 512, 2048, 512, 512)):
        engine.serve(traffic(1, count, seed))
        engine.rest()
        seen.append(engine.status()["agreement"])
    assert "has fallen" in caplog.text and min(seen) < 0.9 < 0.96 < seen[-1]
    assert agreement(head, 1) > 0.99
    assert all(map(operator.is_, held, head.step.operands.tensors()))
    assert addresses == [x.data_ptr() for x in head.step.operands.tensors()]
    assert engine.status()["refits"]["failed"] == 0 and not list(tmp_path.iterdir())


def test_cycles_go_on_during_a_refit_and_its_memory_is_bounded(output, monkeypatch, in_process):
    began, go_on, sizes, fit = threading.Event(), threading.Event(), [], refit.quick_fit

    def slow(layer, states, *more):
        sizes.append(len(states))
        began.set()
        assert go_on.wait(120)
        return fit(layer, states, *more)

    engine = MockEngine(AUTO, output)
    monkeypatch.setattr(refit, "quick_fit", slow)
    monkeypatch.setattr(refit, "_ENOUGH", 2)  # so that even its first refit makes a sketch
    engine.serve(traffic(0, 512))
    assert began.wait(60)
    engine.serve(traffic(0, 2 * KEPT))
    assert not engine.status()["refits"]["taken"]
    go_on.set()
    engine.rest()
    assert engine.status()["refits"]["taken"] >= 1 and 0.7 * KEPT < max(sizes) <= KEPT


def test_a_refit_that_is_worse_or_fails_changes_nothing(output, monkeypatch, caplog, in_process):
    engine, fit = MockEngine(Options("auto", "sketch"), output), refit.quick_fit
    monkeypatch.setattr(refit, "_ENOUGH", 2)
    engine.serve(traffic(0, 4096))
    engine.rest()
    before, taken = engine.head.probs(traffic(0, 8)), engine.status()["refits"]["taken"]

    def out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def misled(layer, states, *more):
        return fit(layer, traffic(3, 2048), *more)

    for outcome, fitting in (("worse", misled), ("failed", out_of_memory)):
        monkeypatch.setattr(refit, "quick_fit", fitting)
        engine.serve(traffic(0, 2048, 1))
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
    assert again.head.setting.rank == DIM // 2


def test_a_head_that_cannot_refit_is_audited_and_warns(bundles, caplog):
    bundle = bundles("eagle")
    layer = decoder_for(bundle.path).drafter.output
    engine = MockEngine(Options(str(bundle.path), "pruned"), layer, models=bundle.about.models)
    hot = torch.isin(torch.arange(len(layer)), engine.head.hot)
    caplog.set_level(logging.INFO)
    for rows, expected in ((layer.weight[hot], 1), (layer.weight[~hot], 0)):
        assert "fallen" not in caplog.text
        for _ in range(48 if expected else 16):
            engine.serve(rows[:512])
            engine.rest()
        assert engine.status()["agreement"] == expected
    assert caplog.text.count("has fallen") == 1 and "Build it again" in caplog.text
    assert "the pruned head agrees with the exact one at 100.0%" in caplog.text


def test_an_engine_that_drafts_around_the_head_is_stopped(output):
    with pytest.raises(rdk.RdkError, match="does not go through RDK's head"):
        MockEngine(AUTO, output, probe=lambda states: False)
    engine = MockEngine(AUTO, output)
    engine.serve(traffic(0, 32))
    before = engine.runtime.steps()
    with pytest.raises(rdk.RdkError, match="drafts without RDK's head"):
        engine.runtime.check_drafted(before, 1)
    engine.serve(traffic(0, 16))
    engine.runtime.check_drafted(before, 1)
    with pytest.raises(rdk.RdkError, match="drafts without RDK's head"):
        engine.runtime.check_drafted(before, 2)  # its later steps


@pytest.mark.parametrize("options", [Options("auto", "pruned"), Options(refit=True)])
def test_only_a_fitted_head_can_refit(options, tiny):
    with pytest.raises(rdk.RdkError, match="only these heads"):
        check_files(options, str(tiny.target))


def test_auto_reads_none_of_the_targets_files(tmp_path):
    """The engine may have another revision or tokenizer, or Mistral's params.json alone."""
    (tmp_path / "params.json").write_text("{}")
    check_files(AUTO, str(tmp_path))
    with pytest.raises(rdk.RdkError, match="cannot load the config"):
        check_files(Options(token_map="map.pt"), str(tmp_path))


def test_a_bundle_in_a_folder_called_auto_is_still_a_bundle(bundles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert AUTO.learns
    (tmp_path / "auto").symlink_to(bundles("eagle").path)
    assert not AUTO.learns


def test_a_record_of_two_requests_has_one_to_fit_on_and_one_held_out(output, tmp_path):
    class Two(MockEngine):
        slots = 2

    engine = Two(Options(record=str(tmp_path)), output)
    engine.serve(traffic(0, 40))
    engine.flush()
    calibration = read_record(tmp_path).calibration
    assert calibration.fit.drafter.count == len(calibration.held_out) == 20
