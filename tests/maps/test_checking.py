import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import rdk
from rdk.store.bundle import MAPS, PROBS, SKETCH
from tests.support import tiny as models
from tests.support.commands import error_of, run


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([1, 4096], "id 4096, out of range"),
        ([3, -1], "negative id -1"),
        ([7, 3, 7], "repeats id 7"),
        (torch.tensor([3, 7, 7]), "repeats id 7"),
        ([], "is empty"),
        (torch.tensor([3.0, 9.0]), "dtype torch.float32"),
        (torch.tensor([[1, 2]]), "shape [1, 2]"),
        (["1", "2"], "not a flat list of numbers"),
        (torch.full([100], 0.01), "length 100"),
        (torch.full([4096], 0.01), "sums to 40.96"),
        (torch.full([4096], torch.nan), "NaN"),
        (torch.ones(100, dtype=torch.bool), "length 100"),
        ({"d2t": torch.tensor([0, 0]), "t2d": torch.ones(2, dtype=torch.bool)}, "length 2"),
    ],
    ids=str,
)
def test_an_error_is_one_line_that_names_the_cause(tiny, tmp_path, content, cause):
    torch.save(content, tmp_path / "file.pt")
    assert cause in error_of("check", tmp_path / "file.pt", "--model", tiny.target)


def test_no_pickled_code_is_run(tiny, tmp_path):
    torch.save([Payload(tmp_path / "ran")], tmp_path / "file.pt")
    for words in (
        ["check", "--model", tiny.target],
        ["convert", "--out", tmp_path / "a"],
        ["map", "--size", 1, "--out", tmp_path / "b"],
    ):
        assert "holds Python objects" in run(*words, tmp_path / "file.pt", code=1).stderr
    assert not (tmp_path / "ran").exists()


def test_what_we_build_passes_until_it_is_damaged(bundles, tiny, tmp_path):
    folder = shutil.copytree(bundles("eagle").path, tmp_path / "bundle")
    rdk.write_map(folder, tmp_path / "pair", size=300, format="speculators")
    for path, kind in [
        (folder, "bundle"),
        (folder / MAPS["var"], "token map"),
        (folder / PROBS, "probabilities"),
        (tmp_path / "pair", "token map"),
    ]:
        verdict = rdk.check(path, tiny.target)
        assert (verdict.kind, verdict.warnings) == (kind, [])
    os.truncate(folder / SKETCH, 1000)
    with pytest.raises(rdk.RdkError, match=r"sketch\.safetensors is truncated"):
        rdk.check(folder, tiny.target)


def test_another_tokenizer_is_refused_by_naming_both(bundles, tiny, tmp_path):
    other = models.make_lm(tmp_path / "other", tokens=4000)
    rdk.write_map(bundles("eagle"), tmp_path / "map.pt", size=300)
    rdk.convert(tmp_path / "map.pt", tmp_path / "map.json")
    for path in (bundles("eagle").path, tmp_path / "map.pt", tmp_path / "map.json"):
        with pytest.raises(
            rdk.RdkError, match=f"tokenizer of {tiny.target}, not for that of {other}"
        ):
            rdk.check(path, other)
    torch.save([1, 4050], tmp_path / "map.pt")  # the fingerprint beside it is now another file's
    warnings = " ".join(rdk.check(tmp_path / "map.pt", other).warnings)
    assert (
        "no fingerprint" in warnings
        and "256 of the 256 single-byte" in warnings
        and "1 ids are padding" in warnings
    )


def test_coverage_by_script(tiny, tmp_path):
    (tmp_path / "data.json").write_text(json.dumps(["the", "鑫鑫", "Ѭ"]))
    latin, han, cyrillic = (tiny.tokenizer.encode(text) for text in ("the", "鑫鑫", "Ѭ"))
    torch.save(list({*latin, *han}), tmp_path / "map.pt")
    found = rdk.check(tmp_path / "map.pt", tiny.target, data=tmp_path / "data.json").coverage
    total = len(latin + han + cyrillic)
    assert {name: (row.tokens, row.percent) for name, row in found.items()} == {
        "all": (total, pytest.approx(100 * len(latin + han) / total)),
        "Latin": (len(latin), 100),
        "Han": (len(han), 100),
        "Cyrillic": (len(cyrillic), 0),
    }


def test_scripts_keep_their_names(tiny, tmp_path):
    letters = {"ー": "Katakana", "の": "Hiragana", "한": "Hangul", "َ": "Arabic", "ᐊ": "Canadian"}
    (tmp_path / "data.json").write_text(json.dumps([*letters, "12", "\ufffd"]))
    torch.save([1, 2], tmp_path / "map.pt")
    found = rdk.check(tmp_path / "map.pt", tiny.target, data=tmp_path / "data.json").coverage
    assert set(found) == {"all", "no letters", *letters.values()}


def test_the_published_variance_map_lacks_llamas_stop_tokens(outside_data, tmp_path):
    config = {
        "model_type": "llama",
        "vocab_size": 128_256,
        "eos_token_id": [128_001, 128_008, 128_009],
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    folder = outside_data / "llama-3.1-8b"
    assert (
        "128001, 128008, 128009" in run("check", folder / MAPS["var"], "--model", tmp_path).stderr
    )
    with pytest.raises(rdk.RdkError, match="not a distribution"):
        rdk.check(next(folder.glob("target-var-*")), tmp_path)
    assert rdk.check(folder / MAPS["freq"], tmp_path).size == 32_768
    assert rdk.check(next(folder.glob("target-probs-*")), tmp_path).kind == "probabilities"


def test_the_ready_made_files_suit_their_model():
    files = sorted((Path(__file__).parents[2] / "token_maps").rglob("*.pt"))
    assert [rdk.check(file, "HuggingFaceTB/SmolLM2-360M-Instruct").warnings for file in files] == [
        ["57% of the map is just the lowest ids, as filler would be"],  # the one by frequency
        *[[]] * 4,
    ]


def test_a_placeholder_map_gets_a_warning_and_a_full_head_needs_none(tiny, tmp_path):
    file = tmp_path / "model.safetensors"
    zeros = {"d2t": torch.zeros(1000, dtype=torch.long), "t2d": torch.arange(4096) < 1000}
    save_file(zeros | {"lm_head.weight": torch.ones(1000, 1)}, file)
    assert "just the ids 0 to 999" in " ".join(rdk.check(file, tiny.target).warnings)
    for rows in (4096, 4224):
        save_file({"lm_head.weight": torch.ones(rows, 1)}, file)
        verdict = rdk.check(file, tiny.target)
        assert verdict.size == 4096 and len(verdict.warnings) == 1  # of the fingerprint


@pytest.mark.filterwarnings("ignore:only .* distinct tokens")
@pytest.mark.parametrize("nested", ["text_config", "llm_config"])
def test_a_model_type_that_transformers_does_not_know(tiny, tmp_path, nested):
    config = {"model_type": "brand_new", nested: {"vocab_size": 4096, "eos_token_id": 2}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "ids.json").write_text("[260, 28, 30]")
    assert "never be drafted: 2" in " ".join(rdk.check(tmp_path / "ids.json", tmp_path).warnings)
    tiny.tokenizer.save_pretrained(tmp_path)
    bundle = rdk.count(tmp_path, tmp_path / "counted", data=tmp_path / "ids.json")
    assert (bundle.about.data.tokens, bundle.about.vocabulary.stop_ids) == (3, [1, 2])
