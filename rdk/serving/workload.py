"""The requests of a benchmark, chosen by the flags of SGLang's `bench_offline_throughput`."""

import heapq
import math
import random
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle, islice, starmap
from typing import Any

from rdk.arguments import one_of, within
from rdk.corpus.builtin import unseen_prompts
from rdk.corpus.documents import Document, Message, with_options
from rdk.corpus.encoder import Encoder
from rdk.corpus.faults import Faults
from rdk.corpus.replay import Asked, replay
from rdk.corpus.sources import Corpus, Reader, as_corpus
from rdk.corpus.template import spelt_out
from rdk.errors import RdkError, RdkWarning

_SHAREGPT = "anon8231489123/ShareGPT_Vicuna_unfiltered", "ShareGPT_V3_unfiltered_cleaned_split.json"
_UNANSWERED = 256  # new tokens for a prompt that comes with no answer
_DRAFTED = 64  # tokens of the context that an engine may keep for a draft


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
    disable_ignore_eos: bool | None = None  # by default, only random requests ignore it
    extra_request_body: Mapping[str, Any] = field(default_factory=dict)  # sampling parameters
    apply_chat_template: bool | None = None  # by default if the model has one, but not to random
    prompt_suffix: str = ""
    skip_warmup: bool = False

    def __post_init__(self) -> None:
        one_of(("sharegpt", "random"), "dataset", self.dataset_name)
        for name in ("num_prompts", "sharegpt_output_len", "random_input_len", "random_output_len"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise RdkError(f"--{name.replace('_', '-')} must be positive, not {value}")
        within(0, 1, "--random-range-ratio", self.random_range_ratio)
        within(1, 10**7, "--num-prompts", self.num_prompts)

    @property
    def ignores_eos(self) -> bool:
        if self.disable_ignore_eos is None:
            return self.dataset_name == "random"
        return not self.disable_ignore_eos


@dataclass(frozen=True)
class Request:
    ids: list[int]
    new_tokens: int
    category: str
    conversation: int


def make_requests(
    workload: Workload, encoder: Encoder, context: float = math.inf
) -> tuple[list[Request], str]:
    """The requests, and where their text came from. `context` is the most tokens of any."""
    is_random, (documents, source, faults) = workload.dataset_name == "random", _documents(workload)
    if is_random and workload.apply_chat_template is None:
        workload = replace(workload, apply_chat_template=False)
    is_bare = workload.apply_chat_template is False
    asked = starmap(_first_question, enumerate(documents)) if is_bare else replay(documents)
    generator = random.Random(workload.seed)
    # A seeded sample, with some to spare, that never holds the whole dataset.
    sample = heapq.nsmallest(4 * workload.num_prompts + 64, asked, lambda _: generator.random())
    requests: list[Request] = []
    too_long, limit = 0, workload.sharegpt_context_len or math.inf
    for one in sample:
        if len(requests) == workload.num_prompts:
            break
        with faults:
            request = _request(one, workload, encoder)
            if request and (tokens := len(request.ids) + request.new_tokens) <= limit:
                fits = is_random or tokens + _DRAFTED <= context
                requests += [request] * fits
                too_long += not fits
    faults.warn()
    if too_long:
        message = f"requests that exceed the context of {context:,} were left out: {too_long:,}"
        warnings.warn(message, RdkWarning, stacklevel=2)
    if not requests:
        raise RdkError(f"{source} has no prompt that fits these lengths")

    if is_random:

        def length(most: int) -> int:
            return generator.randint(max(int(most * workload.random_range_ratio), 1), most)

        # As in SGLang: real text, repeated or cut to a random length.
        requests = [
            Request(
                list(islice(cycle(r.ids), length(workload.random_input_len))),
                length(workload.random_output_len),
                "random",
                index,
            )
            for index, r in enumerate(islice(cycle(requests), workload.num_prompts))
        ]
    elif len(requests) < workload.num_prompts:
        message = f"only {len(requests):,} prompts can be had from {source}"
        warnings.warn(message, RdkWarning, stacklevel=2)
    return requests, source


def _documents(workload: Workload) -> tuple[Iterable[Document], str, Faults]:
    """With their source, and for those that the chat template refuses."""
    from huggingface_hub import hf_hub_download  # slow to import

    corpus = as_corpus(workload.dataset_path or ())
    path = next(map(str, corpus.sources), None)
    try:
        source = path or hf_hub_download(*_SHAREGPT, repo_type="dataset")
    except Exception:  # the hub's client raises errors of many kinds when it is offline
        message = "ShareGPT cannot be downloaded: using RDK's built-in, model-written prompts"
        warnings.warn(message, RdkWarning, stacklevel=3)
        documents = with_options(unseen_prompts(), corpus.chat_template_kwargs)
        return documents, "the built-in prompts", Faults()
    reader = Reader(
        replace(corpus, sources=[source], skip_bad=corpus.skip_bad or not path), by_line=True
    )
    return _reporting(reader), path or "ShareGPT", Faults(reader.corpus.skip_bad)


def _reporting(reader: Reader) -> Iterator[Document]:
    yield from reader.streams()[0].documents
    reader.report()


def _first_question(number: int, document: Document) -> Asked:
    """As SGLang's own benchmark takes it. With no template, a history has no form."""
    if not isinstance(content := document.content, list):
        return replace(next(replay([document])), answer=None, conversation=number)
    asked, *later = [turn for turn in content if turn["role"] != "system"] or content
    answer = later[0] if later and later[0]["role"] != asked["role"] else None
    return Asked(replace(document, content=[asked]), answer, number)


def _request(asked: Asked, workload: Workload, encoder: Encoder) -> Request | None:
    document, content = asked.document, asked.document.content
    is_bare = workload.apply_chat_template is False
    if isinstance(content, tuple):
        ids = encoder.request(document)
    else:
        *before, last = (
            [{"role": "user", "content": content}] if isinstance(content, str) else content
        )
        last = last | {"content": last["content"] + workload.prompt_suffix}
        is_text = not (before or encoder.tokenizer.chat_template or "token_ids" in last)
        if is_bare or is_text:
            ids = encoder.opening + encoder.encode([last["content"]])[0]
        else:
            ids = encoder.request(replace(document, content=[*before, last]))
    new_tokens = _UNANSWERED if asked.answer is None else _length(asked.answer, encoder)
    if len(ids) < 2 or (is_bare and new_tokens < 2):
        return None
    new_tokens = workload.sharegpt_output_len or max(new_tokens, 2)  # the first needs no cycle
    return Request(ids, new_tokens, document.category, asked.conversation)


def _length(answer: Message, encoder: Encoder) -> int:
    calls = spelt_out(answer.get("tool_calls", []))
    parts = encoder.encode([answer.get("reasoning_content", ""), answer["content"], calls])
    return len(answer.get("token_ids", ())) or sum(map(len, parts))
