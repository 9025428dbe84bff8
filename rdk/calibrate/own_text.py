"""Calibration with no data: the target answers the built-in, model-written prompts."""

from dataclasses import dataclass

import torch

from rdk.batching import batches
from rdk.calibrate.gather import gather
from rdk.calibrate.passage import Window, content_of, is_held_out
from rdk.calibrate.resumable import ResumablePass
from rdk.corpus.builtin import builtin_prompts
from rdk.drafters.pair import Pair
from rdk.models.answers import batch_tokens, cache_tokens, generate
from rdk.models.causal import CausalLM
from rdk.progress import Tally
from rdk.sampling import Sampling
from rdk.stats.calibration import Calibration

# Greedy answers repeat themselves, and would be the same on every round through the prompts.
SAMPLING = Sampling(temperature=0.9)
_SHORTEST, _LONGEST = 48, 512  # the range of the limit on an answer's length


@dataclass(frozen=True)
class PromptBatch:
    """Prompts to answer together."""

    prompts: list[Window]  # with no tokens yet
    length: int


def default_tokens(device: torch.device) -> int:
    return 20_000 if device.type == "cpu" else 400_000


def share_out(tokens: int, prompts: int, context: int) -> tuple[int, int]:
    """How many answers, of what length. Many short ones cover more than a few long ones."""
    length = min(max(tokens // prompts, _SHORTEST), _LONGEST, context // 2)
    return max(tokens // length, 2), length


def pass_over_own_text(
    pair: Pair, tokens: int, tally: Tally
) -> ResumablePass[PromptBatch, Calibration]:
    target, vocabulary = pair.target, pair.target.source.vocabulary
    plan = _plan(target, tokens)

    def add(so_far: Calibration, number: int, batch: PromptBatch) -> Calibration:
        generator = torch.Generator().manual_seed(number)
        answers = generate(
            target,
            [prompt.ids for prompt in batch.prompts],
            max_new_tokens=batch.length,
            stop_ids=vocabulary.stop_ids,
            choose=lambda logits: SAMPLING.draw(logits, generator),
            on_step=tally.add,
        )
        passages = [
            (Window(torch.cat([prompt.ids, answer[:-1]]), answer, prompt.held_out), states)
            for prompt, (answer, states) in zip(batch.prompts, answers, strict=True)
        ]
        generator.manual_seed(len(plan) + number)
        for some in batches(passages, lambda p: len(p[0].ids), batch_tokens(target.device)):
            so_far = gather(so_far, pair, some, generator)
        return so_far

    return ResumablePass(
        key=(pair.digest(), vocabulary.stop_ids, plan[0].length),
        units=lambda: plan,
        content=lambda batch: content_of(batch.prompts),
        add=add,
        size=lambda batch: len(batch.prompts) * batch.length,
        empty=Calibration.empty(vocabulary.size),
        tally=tally,
    )


def _plan(target: CausalLM, tokens: int) -> list[PromptBatch]:
    """Work for up to about `tokens` tokens: answers may stop early."""
    documents = builtin_prompts()
    count, length = share_out(tokens, len(documents), target.context)
    asked = [torch.tensor(target.source.encoder.prompt(doc)) for doc in documents[:count]]
    room, nothing = target.context - length, torch.empty(0)
    prompts = [Window(ids[-room:], nothing, is_held_out(i)) for i, ids in enumerate(asked)]
    chosen = sorted((prompts[i % len(prompts)] for i in range(count)), key=lambda p: len(p.ids))
    groups = batches(chosen, lambda prompt: len(prompt.ids) + length, cache_tokens(target))
    return [PromptBatch(group, length) for group in groups]
