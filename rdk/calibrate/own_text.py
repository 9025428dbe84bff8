"""Calibration with no data: the target answers the built-in, model-written prompts."""

from collections.abc import Mapping

import torch

from rdk.batching import batches
from rdk.calibrate.gather import gather
from rdk.calibrate.passage import Window, content_of, is_held_out
from rdk.calibrate.resumable import ResumablePass
from rdk.corpus.builtin import builtin_prompts
from rdk.corpus.documents import Document, with_options
from rdk.drafters.pair import Pair
from rdk.models.answers import batch_tokens, cache_tokens, generate
from rdk.models.causal import CausalLM
from rdk.progress import Tally
from rdk.sampling import Sampling
from rdk.stats.calibration import Calibration

# Greedy answers repeat themselves, and would be the same on every round through the prompts.
SAMPLING = Sampling(temperature=0.9)
SHORTEST, _LONGEST = 72, 512  # the range of the limit on an answer's length


def default_tokens(device: torch.device) -> int:
    return 20_000 if device.type == "cpu" else 400_000


def share_out(tokens: int, prompts: int, context: int) -> tuple[int, int]:
    """How many answers, of what length. Many short ones cover more than a few long ones."""
    length = min(max(tokens // prompts, SHORTEST), _LONGEST, context // 2)
    return max(tokens // length, 2), length


def pass_over_own_text(
    pair: Pair, tokens: int, tally: Tally, options: Mapping[str, object] | None = None
) -> ResumablePass[list[Window], Calibration]:
    target, vocabulary = pair.target, pair.target.source.vocabulary
    plan, length = _plan(target, tokens, with_options(builtin_prompts(), options))

    def size(batch: list[Window]) -> int:
        """A prompt counts as the target reads it, and again as its statistics are gathered."""
        return sum(2 * len(prompt.ids) + length for prompt in batch)

    tally.expect(sum(map(size, plan)) - tokens)

    def add(so_far: Calibration, number: int, batch: list[Window]) -> Calibration:
        generator = torch.Generator().manual_seed(number)
        answers = generate(
            target,
            [prompt.ids for prompt in batch],
            max_new_tokens=length,
            stop_ids=vocabulary.stop_ids,
            choose=lambda logits: SAMPLING.draw(logits, generator),
            on_step=tally.add,
        )
        passages = [
            (Window(torch.cat([prompt.ids, answer[:-1]]), answer, prompt.held_out), states)
            for prompt, (answer, states) in zip(batch, answers, strict=True)
        ]
        generator.manual_seed(len(plan) + number)
        for some in batches(passages, lambda p: len(p[0].ids), batch_tokens(target.device)):
            so_far = gather(so_far, pair, some, generator)
            tally.add(sum(len(window.ids) + 1 - len(window.tokens) for window, _ in some))
        return so_far

    return ResumablePass(
        key=(pair.digest(), vocabulary.stop_ids, length),
        units=lambda: plan,
        content=content_of,
        add=add,
        size=size,
        empty=Calibration.empty(vocabulary.size),
        tally=tally,
    )


def _plan(
    target: CausalLM, tokens: int, documents: list[Document]
) -> tuple[list[list[Window]], int]:
    """Batches of prompts and an answer's length, for about `tokens` tokens if none stops early."""
    count, length = share_out(tokens, len(documents), target.context)
    asked = [torch.tensor(ids) for ids in target.source.encoder.prompts(documents[:count])]
    room, nothing = target.context - length, torch.empty(0)
    prompts = [Window(ids[-room:], nothing, is_held_out(i)) for i, ids in enumerate(asked)]
    chosen = sorted((prompts[i % len(prompts)] for i in range(count)), key=lambda p: len(p.ids))
    groups = batches(chosen, lambda prompt: len(prompt.ids) + length, cache_tokens(target))
    return list(groups), length
