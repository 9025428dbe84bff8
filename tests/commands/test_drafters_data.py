"""Data of one drafter is not taken for another's, and merging loses none of it."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rdk
from rdk.commands import build_from_engine
from rdk.heads import affinity
from rdk.heads.sketch import tune
from rdk.models.marks import marks_of
from rdk.store.bundle import MAPS
from rdk.store.manifest import Models, differ
from rdk.store.record import RecordManifest, RecordWriter, read_record
from tests.support import tiny as models
from tests.support.damage import zero_half
from tests.support.decoding import decoder_for
from tests.support.records import entry
from tests.support.server import printed_line

pytestmark = pytest.mark.filterwarnings("ignore:only .* distinct tokens")
RECORD = Path(__file__).parents[1] / "fixtures" / "format-1" / "record"


def test_marks_survive_a_change_of_dtype_and_format_and_nothing_else(bundles, tmp_path):
    ours = marks_of(draft := bundles("eagle").about.models.draft)
    tensors = load_file(Path(draft, "model.safetensors"))
    torch.save(
        {f"model.{k}": x.bfloat16() for k, x in tensors.items()}, tmp_path / "pytorch_model.bin"
    )
    assert marks_of(str(tmp_path)).keys() == ours.keys() and not differ(
        ours, marks_of(str(tmp_path))
    )
    assert differ(ours, marks_of(bundles("sharp").about.models.draft))
    assert not differ(ours, marks_of("/nowhere"))


def test_merge_refuses_another_drafter_unless_the_files_cannot_tell(bundles, tmp_path):
    with pytest.raises(rdk.RdkError, match="different drafters"):
        rdk.merge([bundles("eagle"), bundles("sharp")], tmp_path / "out")
    manifest = shutil.copytree(bundles("sharp").path, tmp_path / "old") / "manifest.json"
    manifest.write_text(json.dumps(bundles("sharp").manifest | {"draft_marks": {}}))
    with pytest.warns(rdk.RdkWarning, match="cannot tell"):
        assert rdk.merge([bundles("eagle"), manifest.parent], tmp_path / "out").about.sketch


def test_a_record_refuses_another_drafter_and_damage(bundles, tmp_path):
    def writer(kind):
        about = bundles(kind).about
        manifest = RecordManifest(
            models=about.models, vocab_size=4096, draft_marks=about.draft_marks
        )
        return RecordWriter(tmp_path, decoder_for(bundles(kind).path).drafter.output, manifest)

    writer("eagle")
    writer("eagle").append(entry(torch.randn(50, 128)))
    with pytest.raises(rdk.RdkError, match="another drafter"):
        writer("sharp")
    assert read_record(tmp_path).calibration.fit.drafter.count == 50
    zero_half(next(tmp_path.glob("recent-*")))
    with pytest.raises(rdk.RdkError, match=r"recent-.* is damaged"):
        read_record(tmp_path)


def test_format_1_called_mtp_eagle():
    assert Models("model", "model", "EAGLE").algorithm == "NEXTN"
    assert Models("model", "draft", "EAGLE").algorithm == "EAGLE"


def test_counted_text_reaches_the_recommended_map_of_a_merge(bundles, tiny, tmp_path):
    rare = sorted(set(range(4096)) - set(torch.load(bundles("eagle").path / MAPS["blend"])))[-3:]
    (tmp_path / "ids.json").write_text(json.dumps(rare * 500))
    counted = rdk.count(tiny.target, tmp_path / "counted", data=tmp_path / "ids.json")
    merged = rdk.merge([bundles("eagle"), counted], tmp_path / "merged", device="cpu")
    again = rdk.merge([merged, bundles("eagle")], tmp_path / "again", device="cpu")
    for bundle in (merged, again):
        assert set(torch.load(bundle.path / MAPS["blend"])) > set(rare)


def test_merge_takes_the_largest_of_each_setting(bundles, tiny, tmp_path, monkeypatch):
    parts, draft = [], bundles("eagle").about.models.draft
    for setting in [(128, 16, 16), (64, 128, 64)]:
        monkeypatch.setattr(tune, "settings", lambda *shape, setting=setting: [setting])
        parts.append(rdk.build(tiny.target, tmp_path / str(setting), draft=draft, data=tiny.data))
    merged = rdk.merge(parts, tmp_path / "merged")
    assert merged.manifest["sketch"] == {"rank": 128, "hot": 128, "candidates": 64}


def test_the_affinity_temperature_is_chosen_under_the_drafters_cap(
    bundles, tiny, tmp_path, monkeypatch
):
    pair = bundles("qwen2").about.models
    caps = set()
    distribution = affinity.AffinityHead.distribution
    monkeypatch.setattr(
        affinity.AffinityHead,
        "distribution",
        lambda head, x: caps.add(head.shaping.cap) or distribution(head, x),
    )
    rdk.build(pair.target, tmp_path / "out", draft=pair.draft, data=tiny.data)
    assert caps == {8.0}


def test_a_map_for_the_sketch_is_not_dropped_in_silence(bundles):
    weight = decoder_for(bundles("eagle").path).drafter.output.weight
    with pytest.warns(rdk.RdkWarning, match="takes no token map"):
        rdk.load_head(bundles("eagle"), weight, token_map=[1, 2, 3])


def test_the_engine_answers_every_source_by_its_weight(tiny, tmp_path, monkeypatch):
    asked = Counter()

    def run_job(launcher, flags, batches, on_batch):
        asked.update(ids[0] for batch in batches for ids, _ in batch)
        raise KeyboardInterrupt

    monkeypatch.setattr(build_from_engine, "run_job", run_job)
    for token in (5, 6):
        (tmp_path / f"{token}.jsonl").write_text(f"[{token}, 9]\n" * 500)
    corpus = rdk.Corpus([tmp_path / "5.jsonl", tmp_path / "6.jsonl"], [1, 3])
    with pytest.raises(KeyboardInterrupt):
        rdk.build_in_sglang(tiny.target, tmp_path / "out", data=corpus, tokens=72 * 40)
    assert asked == {5: 10, 6: 30}


def test_a_recorded_bundle_keeps_its_kind_of_drafter(tmp_path):
    model = models.make_lm(tmp_path / "model", vocab_size=300)
    bundle = rdk.build_from_record(RECORD, tmp_path / "out", model=model, size=270)
    assert "STANDALONE" in printed_line(bundle)
