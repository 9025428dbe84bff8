"""Each format must open in every later version, so these fixtures are never made again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from msgspec import structs

import rdk
from rdk.heads.registry import HEADS
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.output_layer import OutputLayer
from rdk.serving.engine import Options
from rdk.stats.moments import Moments
from rdk.store.bundle import MAPS, PROBS, verify
from rdk.store.contents import statistics_of
from rdk.store.origin import read_origin
from rdk.store.record import RecordWriter, read_record
from rdk.store.record_parts import merge_parts, traffic_files
from rdk.store.sketch_file import StoredSketch
from tests.support.mock_engine import MockEngine
from tests.support.records import entry

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
SECOND = FIXTURES.with_name("format-2")
BOOSTED = json.loads((SECOND / "expected.json").read_text())
THIRD = FIXTURES.with_name("format-3")  # of records alone


def numbers(rows):
    """[rows, 32] from a formula: the head that the fixtures were fitted to, and states for it."""
    return (torch.arange(rows * 32).square() % 1009 / 1009 - 0.5).view(rows, 32)


@pytest.mark.parametrize("name", [name for name in HEADS if HEADS[name].needs != "boost"])
def test_every_head_of_a_bundle_drafts_as_it_did(name):
    probs, ids = rdk.load_head(FIXTURES / "bundle", numbers(300), name).topk(
        2 * numbers(300)[280:283], 2
    )
    assert ids.tolist() == EXPECTED[name]["ids"]
    torch.testing.assert_close(probs, torch.tensor(EXPECTED[name]["probs"]), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::rdk.RdkWarning")
def test_a_bundles_statistics_give_its_files_and_still_merge(tmp_path):
    bundle = rdk.open_bundle(FIXTURES / "bundle")
    verify(bundle)
    for by in ("freq", "var"):
        ids = rdk.write_map(bundle, tmp_path / "map.pt", size=270, by=by)
        assert ids == torch.load(bundle.path / MAPS[by], weights_only=True)
    assert torch.equal(
        rdk.write_probs(bundle, tmp_path / "p.pt"),
        torch.load(bundle.path / PROBS, weights_only=True),
    )
    merged = statistics_of(rdk.merge([bundle, bundle], tmp_path / "merged"))
    assert merged.counts.sum() == merged.drafter.count == 2 * EXPECTED["tokens"]


def test_a_record_and_a_maps_fingerprint():
    record = read_record(FIXTURES / "record")
    assert torch.equal(record.output.weight, numbers(300))
    assert (record.calibration.fit.drafter.count, len(record.calibration.held_out)) == (40, 10)
    assert record.calibration.fit.counts.nonzero().tolist() == [[5], [7]]
    assert read_origin(FIXTURES / "map.pt").vocab_size == 300


@pytest.mark.parametrize("case", BOOSTED)
def test_every_head_of_a_format_2_bundle_drafts_as_it_did(case):
    """An EAGLE-3 head with the even rows of its target's."""
    (name, _, sampled), weight = case.partition("-"), numbers(300)
    head = rdk.load_head(
        SECOND / "bundle", weight[::2], name, target_weight=weight, sampled=bool(sampled)
    )
    probs, ids = head.given(torch.tensor([5, 41, 9, 5])).topk(2 * weight[280:283], 2)
    assert ids.tolist() == BOOSTED[case]["ids"]
    torch.testing.assert_close(probs, torch.tensor(BOOSTED[case]["probs"]), atol=1e-4, rtol=0)


def test_a_format_2_bundle_and_record_are_whole():
    verify(bundle := rdk.open_bundle(SECOND / "bundle"))
    record = read_record(SECOND / "record")
    for about in (bundle.about, record.about):
        assert (about.serving.tree, about.serving.dtype) == ("3/1/4", "bfloat16")
        assert about.draft_marks == {"fc.weight": [1, 2, 3, 4, 5, 6, 7, 8]}
    assert statistics_of(bundle).drafter.count == 600
    assert torch.equal(record.output.target.weight, numbers(300))
    assert torch.equal(record.output.weight, numbers(300)[record.output.token_ids])
    calibration = record.calibration
    assert len(calibration.lessons) == len(calibration.trials) == len(calibration.held_out) == 12
    assert calibration.lessons["evidence"].shape == (12, 4, 3)


@pytest.mark.filterwarnings("error::rdk.RdkWarning")
def test_a_format_3_record_is_whole():
    """A part, a file that it holds already, a newer one, and one with counts alone."""
    record = read_record(THIRD / "record")
    expected = json.loads((THIRD / "expected.json").read_text())
    calibration, whole = record.calibration, record.calibration.whole
    assert (record.about.format, record.about.serving.tree) == (3, "3/1/4")
    assert torch.equal(record.output.target.weight, numbers(300))
    assert torch.equal(record.output.weight, numbers(300)[record.output.token_ids])
    assert {k: n for k, n in enumerate(whole.counts.tolist()) if n} == {5: 2, 7: 4, 9: 4, 299: 6}
    assert (calibration.fit.drafter.count, calibration.rest.drafter.count) == (30, 15)
    assert [len(getattr(calibration, x)) for x in ("held_out", "lessons", "trials")] == [15, 27, 9]
    assert whole.drafter.mean[:3].tolist() == pytest.approx(expected["mean"], abs=1e-3)
    assert whole.drafter.variance.trace().item() == pytest.approx(expected["variance"], abs=1e-3)
    for name in ("lessons", "trials"):
        sums = {k: getattr(calibration, name)[k].double().sum().item() for k in expected[name]}
        assert sums == pytest.approx(expected[name], abs=1e-3)


@pytest.mark.filterwarnings("error::rdk.RdkWarning")
@pytest.mark.parametrize("fixtures", [FIXTURES, SECOND, THIRD], ids=lambda folder: folder.name)
def test_a_record_stays_whole_as_a_new_server_adds_to_it_and_merges(fixtures, tmp_path):
    old = read_record(folder := shutil.copytree(fixtures / "record", tmp_path / "record"))
    engine = MockEngine(Options(record=str(folder)), old.output, models=old.about.models)
    engine.serve(numbers(48))
    engine.flush()
    engine.runtime._recorder.close()
    assert not any(file.stat().st_mode & 0o77 for file in folder.iterdir())
    added = read_record(folder)
    assert merge_parts(folder, 300, 32) == 0 and len(traffic_files(folder)) == 1

    before = old.calibration.whole
    for new in (added, read_record(folder)):
        assert new.about == structs.replace(old.about, format=3)
        assert torch.equal(new.output.weight, old.output.weight)
        after = new.calibration.whole
        tokens = old.output.logits(numbers(48)).argmax(1)
        assert torch.equal(after.counts - before.counts, tokens.bincount(minlength=300))
        moments = before.drafter + Moments.joint(numbers(48))
        torch.testing.assert_close(vars(after.drafter), vars(moments), atol=1e-4, rtol=0)
        for name in ("held_out", "lessons", "trials"):
            theirs, ours = getattr(old.calibration, name), getattr(new.calibration, name)
            for column in theirs.columns.keys() - {"key"}:
                rows = ours[column].flatten(1).tolist()
                assert all(row in rows for row in theirs[column].flatten(1).tolist())


def test_a_record_of_quantised_heads(tmp_path):
    """The drafter's is int4 with zero points, and the target's NVFP4."""
    folder = shutil.copytree(SECOND / "record", tmp_path / "record")
    shutil.copy(SECOND / "quantised-head.safetensors", folder / "head.safetensors")
    record = read_record(folder)
    own, target = record.output.weight, record.output.target.weight
    assert (own.kind, target.kind, own.dtype) == ("uint4", "fp4", torch.bfloat16)
    torch.testing.assert_close(
        own.float(), numbers(300)[record.output.token_ids], atol=0.04, rtol=0
    )
    torch.testing.assert_close(target.float(), numbers(300), atol=0.1, rtol=0)
    RecordWriter(tmp_path / "again", record.output, record.about).append(entry(numbers(12)))
    assert torch.equal(read_record(tmp_path / "again").output.weight.dense(), own.dense())


def test_a_sketch_skips_candidates_only_if_it_stores_its_error():
    def rescored(path, weight):
        head = SketchHead(OutputLayer.of(weight), StoredSketch.load(path).fitted)
        logits, _ = head.score(4 * numbers(300)[280:290], top_only=True)
        return logits[:3, len(head.hot) :].isfinite().sum(1).tolist(), head.setting.candidates

    assert rescored(SECOND / "skipping-sketch.safetensors", numbers(300) + 0.25) == ([2, 2, 1], 32)
    counts, candidates = rescored(FIXTURES / "bundle" / "sketch.safetensors", numbers(300))
    assert counts == [candidates] * 3


def test_format_1_has_no_boosted_head_and_serves_its_sketch():
    assert Options(str(FIXTURES / "bundle")).head == "sketch"
    with pytest.raises(rdk.RdkError, match="no boosted head: run `rdk build` again"):
        rdk.load_head(FIXTURES / "bundle", numbers(300), "boosted")


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    manifest = shutil.copytree(FIXTURES / "bundle", tmp_path / "bundle") / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(rdk.RdkError, match=r"format 99.*upgrade"):
        rdk.open_bundle(manifest.parent)
