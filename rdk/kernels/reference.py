"""The draft step in plain torch: the path for every device without Triton, and the oracle."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rdk.kernels import ALL_UP_TO, PICKED
from rdk.kernels.context import FLOOR, LONGEST, MATCHES, WINDOW, Boosted, Context, Matches
from rdk.kernels.levels import Levels, fastest
from rdk.kernels.operands import (
    DEPTH,
    EXCLUDED,
    HOT_LEAD,
    PICKS,
    SOFTNESS,
    SURE,
    Operands,
    Sketch,
)
from rdk.linear import linear
from rdk.quantised import Quantised, Weight


class Step:
    def __init__(self, operands: Operands) -> None:
        self.operands = operands
        self._sizes = [operands.rank, operands.lifted, len(operands.hot)]
        self._slices = torch.arange(operands.slices, device=operands.hot.device)[:, None]
        with torch.inference_mode(False):  # a refit is copied in under either mode
            self._levels, self._projection = self._unpacked()

    def _unpacked(self) -> tuple[Levels, Tensor]:
        """The CPU has no graphs, and so need not multiply the columns that a fit leaves unused."""
        op, sketch = self.operands, self.operands.sketch
        levels = op.levels()[:, : int(op.used) if op.used.is_cpu else op.rank].contiguous()
        projection = sketch.projection[: sum(self._sizes)].float()
        return fastest(levels, sketch.scale, sketch.bias), projection

    def take(self, tensors: list[Tensor]) -> None:
        """Copy in another fit's `Operands.tensors`, so that captured graphs stay valid."""
        self.operands.take(tensors)
        levels, projection = self._unpacked()
        self._projection.copy_(projection)
        if projection.is_cpu:
            self._levels = levels
            return
        for name in ("values", "scale", "bias"):
            getattr(self._levels, name).copy_(getattr(levels, name))

    def score(self, hidden: Tensor, top_only: bool = False) -> tuple[Tensor, Tensor]:
        """[M, d] to exact float32 logits and their tokens, [M, width]: hot first, then candidates.

        A slice with too few tokens to pick from leaves logits of -inf. So does a candidate that is
        skipped, which only `top_only` allows.
        """
        skips = top_only and len(hidden) > ALL_UP_TO
        with torch.inference_mode():  # it spares many small operators their bookkeeping
            parts = [self._score(rows, skips) for rows in hidden.split(self._levels.most)]
        logits, ids = zip(*parts, strict=True)
        return torch.cat(logits), torch.cat(ids)

    def argmax(self, logits: Tensor, ids: Tensor) -> Tensor:
        """The top token of what `score` gave."""
        return ids.gather(1, logits.argmax(1, keepdim=True))[:, 0]

    def finish(self, logits: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The top k of the softmax over what `score` gave."""
        columns = logits.topk(k).indices
        return logits.softmax(-1).gather(1, columns).clamp(max=SURE), ids.gather(1, columns)

    def _score(self, hidden: Tensor, skips: bool) -> tuple[Tensor, Tensor]:
        op, sketch, hidden = self.operands, self.operands.sketch, hidden.float()
        z, lifted, hot_logits = linear(hidden, self._projection).split(self._sizes, 1)
        size = torch.linalg.vector_norm(hidden, dim=1, keepdim=True).clamp(min=1e-15)
        scale = (sketch.length / size).where(sketch.length > 0, 1)
        z = z * (sketch.gain * scale) - sketch.offset
        z, hot_logits = (z + 0.5).floor().nan_to_num().clamp(-127, 127), finite(hot_logits)

        estimates = self._levels.estimates(z[:, : self._levels.rank])
        estimates = estimates.unflatten(1, (op.slices, op.groups // op.slices, op.lanes))
        winners = estimates.amax(3)
        best, group = winners.topk(PICKS)
        lane = estimates.gather(2, group[..., None].expand(-1, -1, -1, op.lanes)).argmax(3)
        bar: Tensor | float = EXCLUDED / 2
        if skips:
            hot = hot_logits.amax(1, keepdim=True) - hidden @ sketch.centre[:, None]
            bar = bars(sketch, winners.flatten(1), hot * scale - sketch.level)
        live = best.flatten(1) > bar
        rows = self._slices.add(group, alpha=op.slices).add(lane, alpha=op.groups).flatten(1) * live
        tokens = op.tokens.take(rows)
        cold_logits = finite(self._rescore(hidden, lifted, rows, tokens, live))
        logits = torch.cat([hot_logits, cold_logits.where(live, -torch.inf)], 1)
        return logits, torch.cat([op.hot.expand(len(hidden), -1), tokens], 1)

    def _rescore(
        self, hidden: Tensor, lifted: Tensor, rows: Tensor, tokens: Tensor, live: Tensor
    ) -> Tensor:
        weight, restored = self.operands.weight, self.operands.restored
        if restored is None:
            return _products(hidden, weight, rows, live)
        is_own, dim = rows < len(weight), restored.weight.shape[1]
        theirs = _products(lifted[:, :dim], restored.weight, tokens - restored.start, ~is_own)
        theirs = theirs + lifted[:, dim, None] + restored.offset
        return _products(hidden, weight, rows, live & is_own).where(is_own, theirs)


def bars(sketch: Sketch, winners: Tensor, hot: Tensor) -> Tensor:
    """[M, 1]: the estimate that a winner must beat to have a real chance of being the top token.

    It lies some errors below a soft maximum of the winners and of the best `hot` logit, on their
    scale. Many rivals raise it, as one of them is then likely to be better than its estimate.
    """
    heat = (SOFTNESS * sketch.error).clamp(min=1e-6)
    rivals = torch.cat([winners, hot + HOT_LEAD * sketch.error], 1)
    top = rivals.amax(1, keepdim=True)
    mass = ((rivals - top) / heat).clamp(min=-80).exp().sum(1, keepdim=True)  # underflow is slow
    bar = top + heat * mass.log() - DEPTH * sketch.error
    return bar.where((sketch.error > 0) & (bar > EXCLUDED / 2), EXCLUDED / 2)


def _products(states: Tensor, weight: Weight, rows: Tensor, wanted: Tensor) -> Tensor:
    """Each state times its [M, n] rows of the weight. Where none is wanted, any value."""
    if isinstance(weight, Tensor) and weight.is_cpu and weight.dtype == torch.float32:
        # This gradient is those products. It copies no row, and skips those marked -1.
        bags, marked = torch.arange(len(rows) + 1) * rows.shape[1], rows.where(wanted, -1).flatten()
        owners = torch.arange(rows.numel()) // rows.shape[1]
        products: Tensor = torch.ops.aten._embedding_bag_per_sample_weights_backward(
            states, weight, marked, bags, owners, 0, -1
        )
        return products.view_as(rows)
    rows = rows * wanted
    picked = F.embedding(rows, weight) if isinstance(weight, Tensor) else weight[rows]
    return (states[:, None] @ picked.float().mT)[:, 0]


def product(hidden: Tensor, weight: Quantised) -> Tensor:
    """[M, d] states times every row: float32 [M, rows]."""
    return torch.cat([linear(hidden.float(), rows.float()) for rows in weight.split(1024)], 1)


def finite(logits: Tensor) -> Tensor:
    """NaN counts as least likely. Any input then gives a distribution over real tokens."""
    return logits.nan_to_num(EXCLUDED).clamp(EXCLUDED, -EXCLUDED)


def match(context: Context, rows: int) -> Matches:
    """Where each row's latest tokens occurred before, and what followed there."""
    slots, each = context.slots.long(), context.rows_each(rows)
    ends = context.lengths[slots] if context.ends is None else context.ends
    slots, lengths = slots.repeat_interleave(each), ends.repeat_interleave(each)[:, None]
    width, branch = context.tokens.shape[1], context.branch
    longest_text = int(lengths.max()) if slots.is_cpu and rows else width
    span = min(WINDOW, max(LONGEST, longest_text + (0 if branch is None else branch.shape[1])))
    places = lengths + context.depth + torch.arange(-span, 0, device=slots.device)
    text = context.tokens[slots[:, None], places % width].where(places >= 0, -1)
    if branch is not None and branch.shape[1]:
        drafts = branch.gather(1, (places - lengths).clamp(0, branch.shape[1] - 1))
        text = text.where(places < lengths, drafts.int())

    running, matched = text >= 0, torch.zeros_like(text)
    for back in range(1, LONGEST + 1):
        latest = text[:, -back, None]
        running = running & (F.pad(text[:, :-back], (back, 0), value=-1) == latest) & (latest >= 0)
        matched += running
    anywhere = matched > 0
    longest = anywhere & (matched == matched.amax(1, keepdim=True))
    keys = (matched * WINDOW + torch.arange(text.shape[1], device=text.device)) * anywhere

    ids, evidence = [], []
    for _ in range(MATCHES):
        best, place = keys.max(1, keepdim=True)
        ids.append(text.gather(1, place).long().where(best > 0, -1))
        same = text == ids[-1]
        keys = keys * ~same
        of_longest, of_all = ((same & x).sum(1, True) / x.sum(1, True) for x in (longest, anywhere))
        facts = torch.cat([(best // WINDOW).log(), of_longest, of_all.log()], 1)
        evidence.append(facts.where(best > 0, 0))
    return Matches(torch.cat(ids, 1), torch.stack(evidence, 1))


def grow(branch: Tensor | None, tokens: Tensor, picks: Tensor | None, first: int = 0) -> Tensor:
    """The [M, depth] branches, one step on. In a tree of top-k n, [B, n] `picks` say which of its
    request's n² candidates each new token was, counting from `first`."""
    if branch is None:
        return tokens.int()[:, None]
    if picks is not None:
        parents = (picks - first) // picks.shape[1]
        branch = (
            branch.unflatten(0, picks.shape).take_along_dim(parents[..., None], 1).flatten(0, 1)
        )
    return torch.cat([branch, tokens.int()[:, None]], 1)


def mix(
    logits: Tensor, ids: Tensor, matches: Matches, foreign: Tensor, numbers: Tensor
) -> tuple[Tensor, Tensor]:
    """Move the matched tokens to columns of their own, with a bonus. `numbers` are the scale and
    the bonus's weights, and `foreign` is 1 for each token that the drafter has no row for."""
    values, found = logits.log_softmax(1), matches.ids
    hit = ids[:, :, None] == found[:, None]
    own = values[:, :, None].where(hit, FLOOR).amax(1).clamp(min=FLOOR)
    size, longest, share = matches.evidence.unbind(2)
    features = [torch.ones_like(own), size, longest, share, foreign[found], own, own * size]
    values = torch.cat([values, own + (torch.stack(features, 2) * numbers[1:]).sum(2)], 1)
    live = torch.cat([~hit.any(2), found >= 0], 1) & (values > -torch.inf)
    scaled = (values.where(live, 0) * numbers[0]).where(live, -torch.inf)  # keeps gradients finite
    return scaled, torch.cat([ids, found.clamp(min=0)], 1)


def boost(
    logits: Tensor, ids: Tensor, context: Context, foreign: Tensor, numbers: Tensor
) -> Boosted:
    """`match` and `mix`. A block is scored at once, but each step's matches depend on the tokens
    before it, so its steps take turns."""
    steps = context.rows_each(len(logits)) if context.is_block else 1
    done: list[Boosted] = []
    for step in range(steps):
        if done:
            context = replace(context, branch=grow(context.branch, done[-1].top, None))
        matches = match(context, len(logits) // steps)
        mixed, tokens = mix(logits[step::steps], ids[step::steps], matches, foreign, numbers)
        done.append(Boosted(mixed, tokens, tokens.gather(1, mixed.argmax(1, keepdim=True))[:, 0]))
    return Boosted(*(torch.stack(part, 1).flatten(0, 1) for part in zip(*done, strict=True)))


def pick(products: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Of [M, rows] logits, the best in each strided group, and its token: [M, PICKED]."""
    padded = F.pad(finite(products.float()), (0, -len(tokens) % PICKED), value=-torch.inf)
    logits, lanes = padded.unflatten(1, (-1, PICKED)).max(1)
    rows = lanes * PICKED + torch.arange(PICKED, device=lanes.device)
    return logits, tokens[rows.where(rows < len(tokens), 0)]


def round_block(columns: Tensor, feedback: Tensor) -> Tensor:
    """Round [n, N] columns in place to ±0.5 and ±1.5, each making up for the errors of those
    before it by their rows of the [n, n] `feedback`. Returns the errors."""
    errors = torch.empty_like(columns)
    for i, error in enumerate(errors):
        rounded = columns[i].floor().clamp_(-2, 1).add_(0.5)
        torch.sub(columns[i], rounded, out=error)
        columns[i] = rounded
        columns[i + 1 :].addr_(feedback[i, i + 1 :], error, alpha=-1)
    return errors
