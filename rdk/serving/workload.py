"""The requests of a benchmark, chosen by the flags of SGLang's `bench_offline_throughput`."""

import heapq
import random
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any

from rdk.arguments import one_of, within
from rdk.corpus.builtin import unseen_prompts
from rdk.corpus.documents import Document, with_options
from rdk.corpus.encoder import Encoder
from rdk.corpus.sources import Corpus, Reader, as_corpus
from rdk.errors import RdkError, RdkWarning

_SHAREGPT = "anon8231489123/ShareGPT_Vicuna_unfiltered", "ShareGPT_V3_unfiltered_cleaned_split.json"
_UNANSWERED = 256  # new tokens for a prompt that comes with no answer


@dataclass(frozen=True)
class Workload:
    """The requests of a benchmark. The fields are the options of `rdk bench`."""

    dataset_name: str = "sharegpt"  # or "random"
    dataset_path: str | Corpus | None = None  # any source of prompts, in place of ShareGPT
    num_prompts: int = 1000
    sharegpt_output_len: int | None = None  # by default, that of each prompt's own answer
    sharegpt_context_len: int | None = None
    random_input_len: int = 1024
    random_output_len: int = 1024
    random_range_ratio: float = 0.0
    seed: int = 42
    disable_ignore_eos: bool = False
    extra_request_body: Mapping[str, Any] = field(default_factory=dict)  # sampling parameters
    apply_chat_template: bool = False
    prompt_suffix: str = ""
    skip_warmup: bool = False

    def __post_init__(self) -> None:
        one_of(("sharegpt", "random"), "dataset", self.dataset_name)
        for name in ("num_prompts", "sharegpt_output_len", "random_input_len", "random_output_len"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise RdkError(f"--{name.replace('_', '-')} must be positive, not {value}")
        within(0, 1, "--random-range-ratio", self.random_range_ratio)
        within(1, 10**7, "--num-prompts", self.num_prompts)


@dataclass(frozen=True)
class Request:
    ids: list[int]
    new_tokens: int
    category: str


def make_requests(workload: Workload, encoder: Encoder) -> tuple[list[Request], str]:
    """The requests, and where their text came from."""
    documents, source = _documents(workload)
    generator = random.Random(workload.seed)
    # A seeded sample, with some to spare, that never holds the whole dataset.
    sample = heapq.nsmallest(4 * workload.num_prompts + 64, documents, lambda _: generator.random())
    limit = workload.sharegpt_context_len or float("inf")
    made = filter(None, (_request(document, workload, encoder) for document in sample))
    requests = [r for r in made if len(r.ids) + r.new_tokens <= limit][: workload.num_prompts]
    if not requests:
        raise RdkError(f"{source} has no prompt that fits these lengths")

    if workload.dataset_name == "random":

        def length(most: int) -> int:
            return generator.randint(max(int(most * workload.random_range_ratio), 1), most)

        # As in SGLang: real text, repeated or cut to a random length.
        requests = [
            Request(
                list(islice(cycle(r.ids), length(workload.random_input_len))),
                length(workload.random_output_len),
                "random",
            )
            for r in islice(cycle(requests), workload.num_prompts)
        ]
    elif len(requests) < workload.num_prompts:
        message = f"only {len(requests):,} prompts can be had from {source}"
        warnings.warn(message, RdkWarning, stacklevel=2)
    return requests, source


def _documents(workload: Workload) -> tuple[Iterable[Document], str]:
    from huggingface_hub import hf_hub_download  # slow to import

    corpus = as_corpus(workload.dataset_path or ())
    path = next(map(str, corpus.sources), None)
    try:
        source = path or hf_hub_download(*_SHAREGPT, repo_type="dataset")
    except Exception:  # the hub's client raises errors of many kinds when it is offline
        message = "ShareGPT cannot be downloaded: using RDK's built-in, model-written prompts"
        warnings.warn(message, RdkWarning, stacklevel=3)
        return with_options(unseen_prompts(), corpus.chat_template_kwargs), "the built-in prompts"
    reader = Reader(
        replace(corpus, sources=[source], skip_bad=corpus.skip_bad or not path), by_line=True
    )
    return _reporting(reader), path or "ShareGPT"


def _reporting(reader: Reader) -> Iterator[Document]:
    yield from reader.streams()[0].documents
    reader.report()


def _request(document: Document, workload: Workload, encoder: Encoder) -> Request | None:
    content, new_tokens = document.content, _UNANSWERED
    if isinstance(content, tuple):
        ids = encoder.prompt(document)
    else:
        turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
        asked, *later = [turn for turn in turns if turn["role"] != "system"] or turns
        text = asked["content"] + workload.prompt_suffix
        if workload.apply_chat_template:
            ids = encoder.prompt(replace(document, content=text))
        else:
            ids = encoder.opening + encoder.encode([text])[0]
        if later and later[0]["role"] != asked["role"]:
            new_tokens = len(encoder.encode([later[0]["content"]])[0])
    if len(ids) < 2 or new_tokens < 2:
        return None
    return Request(ids, workload.sharegpt_output_len or new_tokens, document.category)
