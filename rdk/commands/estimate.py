"""`rdk estimate`: what RDK's head would save, from the models' configs alone."""

import warnings
from dataclasses import asdict, dataclass
from typing import Any

from rdk.arguments import within
from rdk.drafters.kinds import KINDS, TreeShape
from rdk.drafters.outline import Outline
from rdk.errors import RdkError, RdkWarning
from rdk.evaluate.cards import Card
from rdk.evaluate.cycle import Cycle
from rdk.evaluate.head_time import own_head, served_head
from rdk.files import StrPath, model_reference
from rdk.heads.sketch.setting import Setting, safe_rank, shapes
from rdk.serving.engine import AUTO, LAUNCHERS, Options, launcher_of
from rdk.serving.room import room_for
from rdk.store.manifest import Models, Serving

_IN_A_MACHINE = 8  # GPUs


@dataclass(frozen=True)
class Support:
    """Of a pair with RDK's head, in one engine."""

    supported: bool
    reason: str | None = None  # why not
    tree: str | None = None  # the nearest to the one asked for that it drafts
    speedup: float | None = None  # with that
    command: str | None = None


@dataclass(frozen=True)
class Forecast:
    """docs/estimate.md defines the fields. The times are for the first engine that has the pair."""

    target: str
    draft: str
    algorithm: str
    parameters: int
    active_parameters: int
    head_rows: int
    head_width: int
    head_format: str
    gpu: str
    tp: int
    batch: int
    context: int
    tree: str
    head_us: float
    rdk_head_us: float
    step_us: float
    cycle_us: float
    gpu_us: float
    head_share_of_step: float
    head_share_of_cycle: float
    speedup: float
    gpu_speedup: float
    extra_bytes: int
    auto_extra_bytes: int
    engines: dict[str, Support]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def estimate(
    model: StrPath,
    draft: StrPath | None = None,
    *,
    batch: int = 1,
    tree: TreeShape | str | None = None,
    context: int = 1024,
    gpu: str = "H100",
    tp: int | None = None,
) -> Forecast:
    """The gain from time alone, with `batch` requests of `context` tokens. It loads no weights.

    With no `draft`, the model's own MTP layer drafts. `tp` is the number of GPUs, by default the
    fewest that hold the target.
    """
    for name, value, most in (
        ("batch", batch, 10**5),
        ("context", context, 10**8),
        ("tp", tp, 256),
    ):
        within(1, most, f"--{name}", value)
    one = Card.named(gpu)
    pair = Outline.of(model_reference(model), None if draft is None else model_reference(draft))
    asked = pair.usual_shape if tree is None else TreeShape.parse(tree, pair.kind)
    target, drafter = pair.target_stack(context), pair.drafter_stack(context)
    card = one.joined(tp := _ranks(tp, one, target.held + drafter.held, pair))
    (rows, dim), form = pair.head_shape, pair.head_format
    setting = Setting(safe_rank(dim), *max(shapes(rows)))

    def timed(shape: TreeShape) -> tuple[Cycle, float, float]:
        cycle = Cycle(card, target, drafter, shape, KINDS[pair.kind].is_block, batch, context)
        theirs = own_head(card, rows, dim, form.bytes, cycle.head_rows, shape.topk)
        block = shape.steps * cycle.is_block
        ours = served_head(card, rows, dim, form.bytes, setting, cycle.head_rows, shape.topk, block)
        return cycle, theirs, ours

    def support(engine: str) -> Support:
        launcher = launcher_of(engine)
        try:
            shape = launcher.served_shape(pair, asked)
        except RdkError as error:
            return Support(False, str(error))
        if not form.is_served:
            return Support(False, f"RDK cannot serve a head that is stored as {form.name}")
        cycle, theirs, ours = timed(shape)
        models = Models(pair.target.name, pair.draft.name, pair.kind)
        ranks = ["--tensor-parallel-size", str(tp)] * (tp > 1)
        line = launcher.serve_command(models, Serving(str(shape)), Options(AUTO), ranks)
        return Support(True, None, str(shape), cycle.whole(theirs) / cycle.whole(ours), line)

    engines = {name: support(name) for name in LAUNCHERS}
    first = next((own for own in engines.values() if own.supported), Support(False))
    cycle, theirs, ours = timed(TreeShape.parse(first.tree or asked, pair.kind))
    # Engines repack a quantised head, and RDK then keeps the rows from before.
    copy = round(rows * dim * form.bytes) if form.bytes < 2 else 0
    return Forecast(
        target=pair.target.name,
        draft=pair.draft.name,
        algorithm=pair.kind,
        parameters=round(target.stored + _embedding(pair)),
        active_parameters=round(target.used + _embedding(pair)),
        head_rows=rows,
        head_width=dim,
        head_format=form.name,
        gpu=one.name,
        tp=tp,
        batch=batch,
        context=context,
        tree=str(cycle.shape),
        head_us=theirs,
        rdk_head_us=ours,
        step_us=cycle.draft(theirs) / cycle.passes,
        cycle_us=cycle.whole(theirs),
        gpu_us=cycle.on_device(theirs),
        head_share_of_step=cycle.passes * theirs / cycle.draft(theirs),
        head_share_of_cycle=cycle.passes * theirs / cycle.whole(theirs),
        speedup=first.speedup or 1.0,
        gpu_speedup=cycle.on_device(theirs) / cycle.on_device(ours) if first.supported else 1.0,
        extra_bytes=setting.bytes(rows // tp, dim) + copy // tp,
        auto_extra_bytes=sum(room_for(rows // tp, dim)) + copy // tp,
        engines=engines,
    )


def _ranks(asked: int | None, card: Card, held: float, pair: Outline) -> int:
    heads, needed = pair.target.size("num_attention_heads"), card.needed_for(held)
    if asked and heads % asked:
        raise RdkError(
            f"--tp must divide the target's {heads} attention heads, and {asked} does not"
        )
    if asked and not card.holds(held / asked):
        _warn(f"{asked} × {card.name} will hardly hold {held / 1e9:,.0f} GB of weights")
    if (ranks := asked or needed) > _IN_A_MACHINE:
        _warn(f"{ranks} GPUs usually span machines, which the times and the lines leave out")
    return ranks


def _warn(message: str) -> None:
    warnings.warn(message, RdkWarning, stacklevel=4)


def _embedding(pair: Outline) -> int:
    """Its weights, unless they are the head's."""
    target = pair.target
    is_tied = target.fields.get("tie_word_embeddings")
    return 0 if is_tied else target.size("vocab_size") * target.size("hidden_size")
