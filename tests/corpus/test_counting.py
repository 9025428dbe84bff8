"""`rdk count` gives what a loop of `tokenizer.encode` gives, for each kind of tokenizer."""

import json
import random
import shutil

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import rdk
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


@pytest.mark.parametrize(
    "model",
    [
        "openai-community/gpt2",
        "FacebookAI/xlm-roberta-base",
        "google-bert/bert-base-uncased",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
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
    counter = TokenCounter(Encoder(tokenizer, 2000))
    counts = counter.count([Span(text) for text in texts])
    assert counter.by_word
    assert {token: n for token, n in enumerate(counts) if n} == by_loop(tokenizer, texts)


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
