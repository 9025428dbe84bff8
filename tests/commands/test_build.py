import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import rdk
from rdk.corpus.builtin import builtin_prompts, unseen_prompts
from rdk.models.answers import generate
from rdk.models.causal import CausalLM
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource
from rdk.store.bundle import FILES, MAPS, RESTORED, SKETCH
from rdk.store.contents import statistics_of
from tests.support import tiny as models
from tests.support.commands import run
from tests.support.decoding import PROMPTS, decoder_for, plain_greedy


def test_a_bundle_has_its_files_and_no_copy_of_the_weights(bundles):
    bundle = bundles("eagle")
    assert {file.name for file in bundle.path.iterdir()} == FILES - {RESTORED}
    assert all(
        len(torch.load(bundle.path / name, weights_only=True)) == 1024 for name in MAPS.values()
    )
    assert (bundle.path / SKETCH).stat().st_size < 0.3 * bundle.manifest["results"]["heads"][
        "full"
    ]["bytes"]
    statistics, heads = statistics_of(bundle), bundle.manifest["results"]["heads"]
    assert (
        4.4 < statistics.drafter.count / statistics.target.count < 5
    )  # five depths, where they reach
    assert heads["sketch"]["retention"] > 99 > 70 > heads["blend"]["retention"]


def test_the_target_writes_its_own_text_and_with_no_draft_says_how_to_get_the_head(tiny, tmp_path):
    printed = run(
        "build", tiny.target, "--tokens", 432, "--device", "cpu", "--out", tmp_path / "out"
    ).stdout
    assert "run `rdk build` with --draft" in printed and "--speculative-token-map" in printed
    assert statistics_of(rdk.open_bundle(tmp_path / "out")).target.count == 432
    with pytest.raises(rdk.RdkError, match="no sketch head"):
        rdk.load_head(tmp_path / "out", torch.ones(4096, 128))


def test_the_prompts_are_broad_and_none_is_reported_on():
    files = [
        Path(rdk.__file__).parent / "corpus/prompts/languages.jsonl",
        Path(__file__).parents[2] / "experiments/prompts/tuning.jsonl",
    ]
    languages, tuning = (
        [json.loads(line) for line in file.read_text().splitlines()] for file in files
    )
    assert len({record["language"] for record in languages}) >= 15
    texts = [doc.content[0]["content"] for doc in builtin_prompts() + unseen_prompts()] + [
        r["prompt"] for r in tuning
    ]
    assert len(set(texts)) == len(texts)


@torch.no_grad()
def test_batched_generation_keeps_the_states_of_a_plain_pass(bundles):
    target = decoder_for(bundles("eagle3").path).target
    prompts = [torch.tensor(ids) for ids in PROMPTS]
    expected = plain_greedy(bundles("eagle3"), PROMPTS, [12] * 6)
    answers = generate(
        target, prompts, max_new_tokens=12, stop_ids=[expected[1][4]], choose=lambda x: x.argmax(-1)
    )
    assert [tokens.tolist() for tokens, _ in answers] == [
        expected[0],
        expected[1][:5],
        *expected[2:],
    ]
    for prompt, (tokens, states) in zip(prompts, answers, strict=True):
        torch.testing.assert_close(
            vars(states), vars(target.states([torch.cat([prompt, tokens[:-1]])])[0])
        )


def test_tied_embeddings_work_and_stay_untouched(tiny, tmp_path):
    torch.manual_seed(0)
    models.AutoModelForCausalLM.from_config(
        models.make_config(tie_word_embeddings=True)
    ).save_pretrained(tmp_path / "tied")
    tiny.tokenizer.save_pretrained(tmp_path / "tied")
    bundle = rdk.build(
        tmp_path / "tied",
        tmp_path / "out",
        draft=models.make_eagle(tmp_path / "draft"),
        data=tiny.data,
        device="cpu",
    )
    embedding = decoder_for(bundle.path).target.model.get_input_embeddings().weight
    for name in ("pruned", "mean-row", "sketch"):
        rdk.load_head(bundle, embedding, name).probs(embedding[:2])
    assert torch.equal(
        embedding, load_file(tmp_path / "tied/model.safetensors")["model.embed_tokens.weight"]
    )


def test_an_eagle_checkpoint_in_the_original_layout(bundles, tiny, tmp_path):
    """pytorch_model.bin, and a config that names the target's own architecture."""
    draft = shutil.copytree(bundles("eagle").about.models.draft, tmp_path / "draft")
    torch.save(load_file(draft / "model.safetensors"), draft / "pytorch_model.bin")
    (draft / "model.safetensors").unlink()
    models.edit_config(draft, architectures=["LlamaForCausalLM"])
    bundle = rdk.build(tiny.target, tmp_path / "out", draft=draft, data=tiny.data, device="cpu")
    assert bundle.manifest["files"] == bundles("eagle").manifest["files"]


def test_drafters_that_do_not_fit_are_refused(bundles, tiny, tmp_path):
    def refused(cause, draft, target=tiny.target):
        with pytest.raises(rdk.RdkError, match=cause):
            rdk.build(target, tmp_path / "out", draft=draft, data=tiny.data, device="cpu")

    refused("tokenizers differ", models.make_lm(tmp_path / "other", tokens=4000))
    refused("its vocab_size is 5000", models.make_eagle(tmp_path / "wide", vocab_size=5000))
    refused(
        "is a MedusaModel", models.make_eagle(tmp_path / "medusa", architectures=["MedusaModel"])
    )
    refused("is not a folder", tmp_path / "missing")
    pair = bundles("eagle3").manifest["models"]
    draft = shutil.copytree(pair["draft"], tmp_path / "no-d2t")
    tensors = load_file(draft / "model.safetensors")
    save_file(
        {key: x for key, x in tensors.items() if key not in ("d2t", "t2d")},
        draft / "model.safetensors",
    )
    refused("3,072 rows for a vocabulary of 4,096, and no d2t", draft, pair["target"])
    assert not list(tmp_path.glob("*out*"))


def test_remote_code_runs_only_with_the_flag(tiny, tmp_path, monkeypatch):
    model = shutil.copytree(tiny.target, tmp_path / "model")
    models.edit_config(model, model_type="own", auto_map={"AutoConfig": "own.OwnConfig"})
    (model / "own.py").write_text(
        "import pathlib\nfrom transformers import LlamaConfig\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
    )
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    words = ["count", model, "--data", tiny.data, "--out", tmp_path / "out"]
    assert "--trust-remote-code" in run(*words, code=1).stderr and not (tmp_path / "ran").exists()
    run(*words, "--trust-remote-code")
    assert (tmp_path / "ran").exists()


@torch.no_grad()
def test_a_device_map_that_offloads_layers_and_the_head(tiny, tmp_path, monkeypatch):
    load, ids = models.AutoModelForCausalLM.from_pretrained, [torch.tensor(PROMPTS[0])]
    whole = CausalLM(ModelSource(tiny.target), LoadOptions.choose("cpu", None))
    tight = dict(max_memory={"cpu": 4_500_000}, offload_folder=tmp_path)
    monkeypatch.setattr(
        models.AutoModelForCausalLM, "from_pretrained", lambda *a, **k: load(*a, **k, **tight)
    )
    spread = CausalLM(
        ModelSource(tiny.target), LoadOptions(torch.device("cpu"), torch.float32, spread=True)
    )
    assert spread.head.weight.is_meta
    torch.testing.assert_close(*(lm.logits(lm.states(ids)[0].hidden) for lm in (whole, spread)))
    assert torch.equal(spread.output_layer().weight, whole.output_layer().weight)


def test_merged_halves_equal_the_whole(bundles, tiny, tmp_path):
    whole, halves = bundles("eagle"), []
    for index, texts in enumerate([tiny.texts[:100], tiny.texts[100:]]):
        (data := tmp_path / f"{index}.json").write_text(json.dumps(texts))
        halves.append(
            rdk.build(
                tiny.target,
                tmp_path / str(index),
                draft=whole.about.models.draft,
                data=data,
                device="cpu",
            ).path
        )
    run("merge", *halves, "--out", tmp_path / "merged", "--device", "cpu")
    ours, theirs = (
        statistics_of(bundle) for bundle in (rdk.open_bundle(tmp_path / "merged"), whole)
    )
    assert torch.equal(ours.counts, theirs.counts)
    for name in ("target", "drafter"):
        torch.testing.assert_close(
            *(getattr(s, name).to_tensors() for s in (ours, theirs)), rtol=1e-4, atol=1e-3
        )
    assert all(
        (tmp_path / "merged" / SKETCH).read_bytes() != (half / SKETCH).read_bytes()
        for half in halves
    )
    assert (
        rdk.generate(tmp_path / "merged", "Hi", max_new_tokens=30, device="cpu").mean_accept_length
        > 2
    )

    other = rdk.count(
        models.make_lm(tmp_path / "other", tokens=4000), tmp_path / "counted", data=tiny.data
    )
    with pytest.raises(
        rdk.RdkError, match=f"tokenizer of {tmp_path}/other, not for that of {tiny.target}"
    ):
        rdk.merge([whole, other], tmp_path / "no")
    with pytest.raises(rdk.RdkError, match="part of the input"):
        rdk.merge(halves, halves[0])
