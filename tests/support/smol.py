"""SmolLM2's tokenizer, under its own chat template or another."""

import functools
import json
from collections import Counter
from pathlib import Path

from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoTokenizer

from rdk import Corpus
from rdk.corpus.sources import Reader
from rdk.models.source import ModelSource

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINKING = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
QUESTION, ANSWER, STOP = "When does the ferry go?", "The ferry goes at ten past nine.", "<|im_end|>"
PLAIN = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

source_of = functools.cache(ModelSource)


def folder_of(model):
    """A SmolLM2 for an engine, which would list the files of a hub name. Some mirrors cannot."""
    names = ("config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config")
    for name in names:
        hf_hub_download(model, f"{name}.json")
    return str(Path(hf_hub_download(model, "model.safetensors")).parent)


def smol_with(folder, template, special=(), plain=()):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens([*THINKING, *plain])
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder / "model")
    AutoConfig.from_pretrained(SMOL, vocab_size=49280).save_pretrained(folder / "model")
    return folder / "model"


def jsonl(folder, *records):
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "data.jsonl"


def excerpts_of(source, model=SMOL, **options):
    """What `rdk count` and `rdk build` are given, without loading the tokenizer each time."""
    reader, encoder = Reader(Corpus([source], **options)), source_of(model).encoder
    excerpts = list(encoder.excerpts(encoder.spans(reader.streams()[0], reader), 1))
    reader.report()
    return excerpts


def texts_of(source, model=SMOL, **options):
    decode = source_of(model).tokenizer.decode
    return [decode(excerpt.tokens) for excerpt in excerpts_of(source, model, **options)]


def counts_of(source, model=SMOL, **options):
    return Counter(token for e in excerpts_of(source, model, **options) for token in e.tokens)
