"""The targets' answers to some prompts, with each real drafter's states along them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from experiments.common import OUT, SMOL_135M, SMOL_360M
from rdk.corpus.documents import Document
from rdk.drafters.drafter import Drafter
from rdk.drafters.pair import load_pair
from rdk.models.answers import generate
from rdk.models.causal import CausalLM
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource
from rdk.output_layer import OutputLayer
from rdk.sampling import Sampling
from rdk.stats.statistics import nest, part
from rdk.tensor_files import load_tensors, save_tensors

ANSWER, STEPS = 96, 3  # tokens, and the depth of a chain
_BATCH, _PADDING = 48, 2  # prompts, and how much longer than the shortest the longest may be


@dataclass(frozen=True)
class Answer:
    """Of N tokens."""

    category: str
    prompt: Tensor
    tokens: Tensor  # [N]
    states: Tensor  # [depths, N, d]: the drafter's before each token; 0 where no draft reaches

    @property
    def loops(self) -> bool:
        """Whether over a third of its runs of 8 tokens repeat an earlier one."""
        runs = self.tokens.unfold(0, min(8, len(self.tokens)), 1)
        return len(runs.unique(dim=0)) < len(runs) * 2 / 3


class Models:
    """EAGLE and EAGLE-3 for SmolLM2-135M, and that model as a drafter for SmolLM2-360M."""

    def __init__(self, drafters: Path) -> None:
        options = LoadOptions.choose("cpu", "bfloat16")
        wanted = {
            "eagle": (SMOL_135M, drafters / "eagle"),
            "eagle3": (SMOL_135M, drafters / "eagle3-12288"),
            "smol": (SMOL_360M, SMOL_135M),
        }
        self._targets: dict[str, CausalLM] = {}
        self._drafters: dict[str, Drafter] = {}
        for name, (target, draft) in wanted.items():
            pair = load_pair(ModelSource(target), str(draft), options)
            assert pair.drafter
            self._targets[name], self._drafters[name] = pair.target, pair.drafter

    def outputs(self) -> dict[str, OutputLayer]:
        """`smol-cut` keeps the rows of the tokens that EAGLE-3 has, which are the commonest."""
        own = {name: drafter.output for name, drafter in self._drafters.items()}
        smol, ids, target = own["smol"], own["eagle3"].tokens, self._targets["smol"].output_layer()
        cut = replace(smol, weight=smol.rows(ids), token_ids=ids, target=target)
        return own | {"smol-cut": cut}

    def answers(
        self, name: str, documents: list[Document], temperature: float
    ) -> dict[str, list[Answer]]:
        """For each drafter. They are kept in out/ under this name."""
        encoder = self._targets["smol"].source.encoder
        prompts = [torch.tensor(ids) for ids in encoder.prompts(documents)]
        if not (path := OUT / f"answered-{name}-{temperature:g}.safetensors").exists():
            tensors: dict[str, Tensor] = {}
            for batch in _batches(prompts):
                for drafters in (["eagle3", "eagle"], ["smol"]):
                    tensors |= self._run(drafters, batch, Sampling(temperature))
            save_tensors(tensors, path)
        tensors = load_tensors(path)
        found = {
            drafter: [
                Answer(documents[i].category, prompt, **part(f"{drafter}-{i}", tensors))
                for i, prompt in enumerate(prompts)
            ]
            for drafter in self._drafters
        }
        return found | {"smol-cut": found["smol"]}

    def _run(
        self, drafters: list[str], prompts: dict[int, Tensor], sampling: Sampling
    ) -> dict[str, Tensor]:
        """The drafters share the answers of the first one's target."""
        target, generator = self._targets[drafters[0]], torch.Generator().manual_seed(min(prompts))
        answers = generate(
            target,
            list(prompts.values()),
            max_new_tokens=ANSWER,
            stop_ids=target.source.vocabulary.stop_ids,
            choose=lambda logits: sampling.draw(logits, generator),
        )
        tensors: dict[str, Tensor] = {}
        for (index, prompt), (tokens, theirs) in zip(prompts.items(), answers, strict=True):
            text = torch.cat([prompt, tokens[:-1]])
            for name in drafters:
                drafter = self._drafters[name]
                features = theirs.features if drafter.taps else theirs.hidden
                [own] = drafter.states([text], [features], STEPS, len(prompt) - 1)
                states = own[:, -len(tokens) :].nan_to_num()
                tensors |= nest(f"{name}-{index}", {"tokens": tokens.clone(), "states": states})
        return tensors


def _batches(prompts: list[Tensor]) -> Iterator[dict[int, Tensor]]:
    """Of prompts of like length, by their index."""
    batch: dict[int, Tensor] = {}
    for index, prompt in sorted(enumerate(prompts), key=lambda pair: len(pair[1])):
        shortest = len(next(iter(batch.values()), prompt))
        if len(batch) == _BATCH or len(prompt) + ANSWER > _PADDING * (shortest + ANSWER):
            yield batch
            batch = {}
        batch[index] = prompt
    yield batch
