"""What lies out of a drafter's reach in the calibration text."""

from collections import defaultdict

import torch
from torch import Tensor

from rdk.maps.coverage import script_of
from rdk.maps.reach import Reach, Share, commonest
from rdk.models.source import ModelSource
from rdk.output_layer import OutputLayer
from rdk.stats.calibration import Calibration

_SCRIPTS = 6  # the commonest, which are listed
_FEWEST = 30  # trials outside, of which a share that is won back says something


def reach_of(
    output: OutputLayer,
    calibration: Calibration,
    source: ModelSource,
    boosted: Tensor | None,
    traffic: bool,
) -> Reach | None:
    """`boosted` is whether that head was right in each trial. None if the drafter lacks nothing.

    It quotes no token of `traffic`.
    """
    whole, foreign, spell = calibration.whole, output.foreign, source.tokenizer.decode
    if output.token_ids is None or not (counts := whole.counts.cpu()).any():
        return None
    none = torch.empty(0, dtype=torch.long)
    wanted = none if boosted is None else calibration.trials["ids"][:, 0].long().cpu()
    won = none if boosted is None else wanted[boosted]

    def share(ids: Tensor, probability: float | None = None) -> Share:
        lacking = ids[foreign[ids]]
        right, tried = (int(torch.isin(tokens, lacking).sum()) for tokens in (won, wanted))
        sizes = float(counts[ids].sum()), float(counts[lacking].sum())
        return Share.of(*sizes, probability, right if tried >= _FEWEST else None, tried)

    by_script = defaultdict(list)
    for token in counts.nonzero()[:, 0].tolist():
        text = spell([token])
        by_script["parts of characters" if "\ufffd" in text else script_of(text)].append(token)
    scripts = {name: share(torch.tensor(ids)) for name, ids in by_script.items()}
    probability = float(whole.target.mean[foreign].sum()) if whole.target.count else None
    return Reach(
        len(output.token_ids),
        source.vocabulary.tokens,
        share(torch.arange(len(counts)), probability),
        dict(sorted(scripts.items(), key=lambda pair: -pair[1].tokens)[:_SCRIPTS]),
        [] if traffic else commonest((counts * foreign).tolist(), spell),
    )
