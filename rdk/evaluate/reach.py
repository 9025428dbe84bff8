"""What lies out of a drafter's reach in the answers that heads were compared on."""

from collections.abc import Sequence

from torch import Tensor

from rdk.decode.decoder import Decoder
from rdk.evaluate.intervals import Sums
from rdk.maps.reach import Reach, Share, commonest


def reach_of(
    decoder: Decoder, answers: Tensor, categories: Sequence[str], full: Sums, boosted: Sums | None
) -> Reach | None:
    """From the sums of those two heads. There is none if the drafter has every token."""
    output, source = decoder.drafter.output, decoder.target.source
    if output.token_ids is None:
        return None

    def share(category: str | None) -> Share:
        chosen = [i for i, own in enumerate(categories) if category in (None, own)]
        tokens, outside, probability = (
            float(full[name][chosen].sum()) for name in ("positions", "outside", "target_cold_mass")
        )
        won = None if boosted is None else float(boosted["won_back"][chosen].sum())
        return Share.of(tokens, outside, probability / tokens, won, outside)

    counts = answers.bincount(minlength=output.vocab_size) * output.foreign
    return Reach(
        len(output.token_ids),
        source.vocabulary.tokens,
        share(None),
        {category: share(category) for category in sorted({*categories})},
        commonest(counts.tolist(), source.tokenizer.decode),
    )
