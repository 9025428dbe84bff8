import pytest
import torch

import rdk
from rdk.models.source import ModelSource
from rdk.store.bundle import MAPS
from rdk.store.contents import statistics_of
from tests.support.counting import counted
from tests.support.smol import ANSWER, PLAIN, THINKING, smol_with

pytestmark = pytest.mark.filterwarnings("ignore:only .* distinct tokens")


def test_the_published_variance_map(outside_data, tmp_path):
    folder = outside_data / "llama-3.1-8b"
    rdk.write_map(next(folder.glob("target-var-*")), tmp_path / "map.pt", size=10_000)
    published = torch.load(folder / MAPS["var"], weights_only=True)
    ours = torch.load(tmp_path / "map.pt", weights_only=True)
    assert sorted(ours) == sorted(published.tolist())  # equal variances stand in another order


@pytest.mark.parametrize("by", ["freq", "var", "mean", "blend"])
def test_a_bundles_map_is_its_stops_its_bytes_and_the_best_of_the_rest(bundles, tiny, tmp_path, by):
    bundle = bundles("eagle")
    ids, kept = (
        rdk.write_map(bundle, tmp_path / "map.pt", size="12.5%", by=by),
        bundle.about.vocabulary.kept_ids(),
    )
    assert len(set(ids)) == len(ids) == 512 and kept < set(ids) and len(kept) == 257
    assert set(tiny.tokenizer.encode("ꙮ𓀀\x07")) < set(ids)
    if by != "blend":
        statistics = statistics_of(bundle)
        values = {
            "freq": statistics.counts,
            "var": statistics.target.variance,
            "mean": statistics.target.mean,
        }[by]
        assert (
            values[list(set(ids) - kept)].min() >= values[list(set(range(4096)) - set(ids))].max()
        )


def test_few_distinct_tokens_are_filled_up_with_the_lowest_ids(tiny, tmp_path):
    (tmp_path / "ids.json").write_text("[900, 900, 800]")
    counted(tiny.target, tmp_path / "ids.json", tmp_path)
    with pytest.warns(rdk.RdkWarning, match="only 2 distinct tokens were seen"):
        assert rdk.write_map(
            tmp_path / "counted", tmp_path / "map.pt", size=5, keep_bytes=False
        ) == [900, 800, 0, 1, 2]
    assert rdk.write_map(
        tmp_path / "counted", tmp_path / "map.pt", coverage=0.6, keep_bytes=False
    ) == [900, 1]
    probs = rdk.write_probs(tmp_path / "counted", tmp_path / "probs.pt", smoothing=0.5)
    assert probs[[900, 800, 7]].tolist() == pytest.approx([2.5 / 2051, 1.5 / 2051, 0.5 / 2051])
    with pytest.raises(rdk.RdkError, match="needs the target's probabilities"):
        rdk.write_map(tmp_path / "counted", tmp_path / "map.pt", size=300, by="var")


@pytest.mark.parametrize("scores", [torch.tensor([1.0, 0, 5, 3, 1]), {0: 1, 2: 5, 3: 3, 4: 1}])
def test_bare_scores_give_the_plain_top_with_ties_to_the_lower_id(tmp_path, scores):
    torch.save(scores, tmp_path / "scores.pt")
    assert rdk.write_map(tmp_path / "scores.pt", tmp_path / "map.pt", size=3) == [2, 3, 0]
    assert rdk.write_map(tmp_path / "scores.pt", tmp_path / "map.pt", coverage=0.8) == [2, 3]
    assert rdk.write_map(tmp_path / "scores.pt", tmp_path / "map.pt", coverage=0.81) == [2, 3, 0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(size=0), "from 1 to 4,096"),
        (dict(size="101%"), "from 1 to 4,096"),
        (dict(size=100), "cannot hold the 257"),
        (dict(size="many"), "not 'many'"),
        (dict(coverage=99), "such as 0.99"),
        (dict(), "either --size or --coverage"),
        (dict(size=300, by="luck"), "unknown ranking"),
        (dict(size=300, format="xml"), "unknown format"),
    ],
)
def test_refusals_write_nothing(bundles, tmp_path, options, cause):
    with pytest.raises(rdk.RdkError, match=cause):
        rdk.write_map(bundles("eagle"), tmp_path / "map.pt", **options)
    assert not list(tmp_path.iterdir())


def test_a_bundles_own_files_are_not_overwritten(bundles):
    with pytest.raises(rdk.RdkError, match="part of a bundle"):
        rdk.write_map(bundles("eagle"), bundles("eagle").path / MAPS["freq"], size=300)


def test_a_share_of_an_unknown_vocabulary_asks_for_its_size(tmp_path):
    torch.save({5: 9, 700: 4, 41: 2}, file := tmp_path / "token_freq.pt")
    for size in ("25%", 800):
        with pytest.raises(rdk.RdkError, match="give --vocab-size"):
            rdk.write_map(file, tmp_path / "map.pt", size=size)
    ids = rdk.write_map(file, tmp_path / "map.pt", size="25%", vocab_size=4096)
    assert (len(ids), ids[:4]) == (1024, [5, 700, 41, 0])


def test_probabilities_are_not_written_under_another_formats_name(bundles, tmp_path):
    with pytest.raises(rdk.RdkError, match=r"end --out in \.pt"):
        rdk.write_probs(bundles("eagle"), tmp_path / "probs.npy")


def test_added_tokens_that_the_model_writes_are_kept_and_missed(tmp_path):
    template = PLAIN.replace(
        "{{ m.content }}", "{{ '[SAY]' * (m.role == 'assistant') + m.content }}"
    )
    model = smol_with(tmp_path, template, special=["[SAY]", "<image>"], plain=["<unused7>"])
    (tmp_path / "a.txt").write_text(ANSWER)
    bundle = rdk.count(model, tmp_path / "counted", data=tmp_path / "a.txt", size=1000)
    ids = torch.load(bundle.path / MAPS["freq"])
    added = ModelSource(model).tokenizer.convert_ids_to_tokens([i for i in ids if i >= 49152])
    assert added == [*THINKING, "[SAY]"] and len(ids) == 1000
    assert rdk.check(bundle.path, model).warnings == []

    torch.save([token for token in ids if token < 49152], tmp_path / "without.pt")
    missing = f"added tokens that the model writes are missing: {', '.join(added)}"
    assert missing in rdk.check(tmp_path / "without.pt", model).warnings
    with pytest.warns(rdk.RdkWarning, match="no room for the 5 added tokens"):
        assert len(rdk.write_map(bundle, tmp_path / "map.pt", size=3, keep_bytes=False)) == 3
