"""`rdk count` gives what a loop of `tokenizer.encode` gives, for each kind of tokenizer."""

import json
import random
import shutil
import subprocess
import sys

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import rdk
from rdk.corpus import counter
from rdk.corpus.counter import TokenCounter
from rdk.corpus.encoder import Encoder, Span
from rdk.models.source import ModelSource
from tests.support.counting import by_loop, counted
from tests.support.tiny import make_config

ODD = [
    *"  \n\t.,'\"-1é中ͺ\u200b\u00a0\u0301\x00🙂",
    "  ",
    "\n\n",
    "'s",
    " the",
    "<mask>",
    "<|endoftext|>",
    "[SEP]",
    "</s>",
    "Жук",
    "a b",
]


PUBLISHED = [
    "openai-community/gpt2",
    "FacebookAI/xlm-roberta-base",
    "google-bert/bert-base-uncased",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


@pytest.mark.parametrize("model", PUBLISHED)
def test_published_tokenizers(tiny, tmp_path, model):
    draw, tokenizer = random.Random(0), ModelSource(model).tokenizer
    texts = tiny.texts + ["".join(draw.choices(ODD, k=40)) for _ in range(1000)]
    (tmp_path / "data.jsonl").write_text(
        "".join(json.dumps({"text": text}) + "\n" for text in texts)
    )
    assert TokenCounter(Encoder(tokenizer, len(tokenizer))).by_word
    assert counted(model, tmp_path / "data.jsonl", tmp_path) == by_loop(tokenizer, texts)

    long_text = "\n".join(tiny.texts * 8)  # read in several pieces, and far past the model's limit
    (tmp_path / "long.txt").write_text(long_text)
    assert counted(model, tmp_path / "long.txt", tmp_path) == by_loop(tokenizer, [long_text])


def test_a_tokenizer_that_merges_across_spaces(tiny, tmp_path):
    backend = Tokenizer(models.BPE())
    backend.train_from_iterator(
        tiny.texts, trainers.BpeTrainer(vocab_size=2000, show_progress=False)
    )
    assert any(" " in token.strip() for token in backend.get_vocab())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.save_pretrained(tmp_path / "model")
    make_config().save_pretrained(tmp_path / "model")
    assert counted(tmp_path / "model", tiny.data, tmp_path) == by_loop(tokenizer, tiny.texts)


def test_a_tokenizer_that_merges_line_breaks_into_punctuation(tiny, tmp_path):
    """As Llama 3's and Qwen's do."""
    texts = [text.replace(". ", ".\n").replace(", ", ",\n\n") for text in tiny.texts]
    backend = Tokenizer(models.BPE())
    pattern = Regex(r" ?\w+| ?[^\s\w]+\n*|\s*\n+|\s+(?!\S)|\s+")
    backend.pre_tokenizer = pre_tokenizers.Split(pattern, "isolated")
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=2000, show_progress=False))
    assert ",\n\n" in backend.get_vocab()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    by_word = TokenCounter(Encoder(tokenizer, 2000))
    counts = by_word.count([Span(text) for text in texts])
    assert by_word.by_word
    assert {token: n for token, n in enumerate(counts) if n} == by_loop(tokenizer, texts)


@pytest.mark.parametrize("model", PUBLISHED)
def test_long_text_without_spaces_is_tokenised_in_windows(tiny, model):
    draw, source = random.Random(0), ModelSource(model)
    chinese = "".join(chr(draw.randrange(0x4E00, 0x5200)) for _ in range(20_000))
    mixed = "".join(draw.choices([*ODD, "a" * 700, "12345" * 90], k=1500))
    for text in (chinese, mixed, "".join("".join(tiny.texts).split()), "a" * 20_001, "🙂" * 9000):
        parts = [ids for _, ids in source.encoder.stretches([text])]
        whole = source.tokenizer.encode(text, add_special_tokens=False)
        assert [token for ids in parts for token in ids] == whole
        assert len(parts) > 1 or "bert-base" in model  # to BERT, a long word is one unknown token


def test_a_long_record_counts_the_same_with_and_without_a_limit(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(counter, "_SLICE", 1000)
    monkeypatch.setattr("rdk.corpus.encoder._EXCERPT", 1000)
    texts = [" ".join(tiny.texts), "".join("".join(tiny.texts).split())]
    (file := tmp_path / "a.json").write_text(json.dumps(texts))
    expected = by_loop(tiny.tokenizer, texts)
    assert counted(tiny.target, file, tmp_path) == expected
    assert counted(tiny.target, file, tmp_path, tokens=10**6) == expected

    monkeypatch.setattr("rdk.corpus.encoder._END", 500)
    for lead in ("", "<think> A</think>"):
        file.write_text(json.dumps({"prompt": texts[0], "response": lead + texts[1]}))
        expected = by_loop(tiny.tokenizer, [f" {lead}{texts[1]}</s>"])
        assert counted(tiny.target, file, tmp_path) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_long_line_without_spaces_takes_little_memory(tiny, tmp_path):
    """Tokenised whole, these 6 MB would add about 1 GB."""
    draw = random.Random(0)
    for name, length in (("short", 10), ("long", 2_000_000)):
        text = "".join(map(chr, draw.choices(range(0x4E00, 0x5200), k=length)))
        (tmp_path / f"{name}.txt").write_text(text)
    script = """
import re, sys, rdk
for name in ("short", "long"):
    rdk.count(sys.argv[1], f"{sys.argv[2]}/out", data=f"{sys.argv[2]}/{name}.txt")
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    shown = subprocess.check_output(
        [sys.executable, "-Wignore", "-c", script, tiny.target, tmp_path]
    )
    before, after = map(int, shown.split())
    assert after - before < 350_000  # kB


def test_weights_and_limits(tiny, tmp_path):
    for name, ids in (("a", [5] * 2000), ("b", [6] * 2000)):
        (tmp_path / f"{name}.json").write_text(json.dumps(ids))
    sources = [tmp_path / "a.json", tmp_path / "b.json"]
    assert counted(tiny.target, rdk.Corpus(sources, [3, 0.5]), tmp_path) == {5: 6000, 6: 1000}
    with pytest.warns(rdk.RdkWarning, match="more than the 1,024 tokens used"):
        assert counted(tiny.target, sources, tmp_path, tokens=1024) == {5: 512, 6: 512}
    with pytest.raises(rdk.RdkError, match="1 weights for 2 sources"):
        rdk.Corpus(sources, [1])


@pytest.mark.filterwarnings("ignore::rdk.RdkWarning")
def test_needs_no_weights_and_finds_a_nested_vocab_size_and_every_stop_id(tiny, tmp_path):
    model = shutil.copytree(
        tiny.target, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    nested = {"model_type": "llama", "vocab_size": 4224, "eos_token_id": [1, 4000]}
    (model / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": nested}))
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [4000, 4001]}))
    bundle = rdk.count(model, tmp_path / "out", data=tiny.data)
    assert (bundle.about.vocabulary.size, bundle.about.vocabulary.stop_ids) == (
        4224,
        [1, 4000, 4001],
    )
    probs = rdk.write_probs(bundle, tmp_path / "probs.pt")
    assert len(probs) == 4224 and probs[:4096].all() and not probs[4096:].any()
    assert sorted(rdk.write_map(bundle, tmp_path / "map.pt", size="100%")) == list(range(4096))
    small = rdk.write_map(bundle, tmp_path / "map.pt", size=10, keep_bytes=False)
    assert [small.count(stop) for stop in (1, 4000, 4001)] == [1, 1, 1]
