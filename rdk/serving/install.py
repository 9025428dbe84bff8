"""Putting the head, and the recorder, into an engine as it starts."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from rdk.errors import RdkError
from rdk.heads.boosted.boosted_head import BoostedHead
from rdk.heads.head import Head
from rdk.heads.registry import HEADS, head_class
from rdk.kernels.context import WINDOW
from rdk.maps.checks import load_probs
from rdk.maps.load import read_map
from rdk.models.marks import marks_of
from rdk.models.source import ModelSource
from rdk.serving.auto import ADDITIONS, from_weights, open_to_context, room_for
from rdk.serving.engine import Cycle, Engine, Options
from rdk.serving.monitor import start_monitor
from rdk.serving.recorder import start_recording
from rdk.serving.tap import Tap
from rdk.store.bundle import open_bundle
from rdk.store.contents import restored_of, sketch_of
from rdk.store.manifest import differ
from rdk.store.materials import Shelf, make_head
from rdk.store.origin import Origin
from rdk.store.verdict import judge

logger = logging.getLogger(__name__)


def check_files(options: Options, target: ModelSource) -> None:
    """What can be refused before any weights are loaded."""
    name = options.head
    if options.learns and (name not in ADDITIONS or options.bundle is None):
        heads = ", ".join(ADDITIONS)
        raise RdkError(f"only these heads, from a bundle or `auto`, refit themselves: {heads}")
    if name is None:
        return
    uses_map = head_class(name).uses_map
    if not uses_map and (options.token_map or options.probs is not None):
        raise RdkError(f"the {name} head takes no token map or probabilities: name another")
    if uses_map and not options.token_map and options.bundle is None:
        raise RdkError(f"the {name} head needs a token map, or a bundle")
    vocabulary, notes = target.vocabulary_at_best()
    if options.bundle is not None and not options.is_auto:
        bundle = open_bundle(options.bundle)
        Origin.of(bundle.about).check(bundle.path, target.name, vocabulary)
        if _is_fitted(name):
            sketch_of(bundle)
            restored_of(bundle)
    for kind, file in (("token map", options.token_map), ("probabilities", options.probs)):
        if file is not None:
            verdict = judge(Path(file), target.name, vocabulary)[0]
            if verdict.kind != kind:
                raise RdkError(f"{file} was given as the {kind}, but it holds the {verdict.kind}")
            for warning in notes + verdict.warnings:
                logger.warning("RDK: %s: %s", file, warning)


@contextmanager
def installed(options: Options, engine: Engine, size_cache: Callable[[], None]) -> Iterator[None]:
    """It has the KV cache sized around what RDK needs. The engine captures its graphs within."""
    held, passing = room_for(*engine.head_shape) if options.learns else (0, 0)
    spare = [torch.empty(size, dtype=torch.uint8, device=engine.device) for size in (held, passing)]
    if options.learns:
        logger.info("RDK sets aside %.0f MB to hold and refit its head", (held + passing) / 1e6)
    size_cache()
    spare.clear()
    probe = _install(options, engine)
    # Some engines size the cache once more, after the graphs.
    spare.append(torch.empty(passing, dtype=torch.uint8, device=engine.device))
    yield
    spare.clear()
    if options.learns and engine.device.type == "cuda":
        torch.cuda.empty_cache()  # a refit has a stream of its own, which cannot reuse that block
    probe()


def _install(options: Options, engine: Engine) -> Callable[[], None]:
    """Returns what must be done once the graphs are captured."""
    name, output = options.head, engine.output_layer()
    head = None if name is None else _draft_with(name, options, engine)
    teaches = options.learns or options.record is not None
    tap = Tap(output, max(engine.steps if teaches else min(engine.steps, 2), 1), engine.topk)
    recorder = None
    if options.record is not None:
        recorder = start_recording(Path(options.record), engine, tap)
        logger.info("RDK records the drafter's states in %s", options.record)
    monitor = None if head is None else start_monitor(head, options, engine, tap)
    unproven = head is not None

    def on_cycle(cycle: Cycle) -> None:
        nonlocal unproven
        if unproven:
            tap.check_written(engine.steps if engine.fixed_shape else 1)
            logger.info("RDK's probe: the engine's own drafts pass through the %s head", name)
            unproven = False
        lessons = tap.lessons(cycle) if recorder or options.learns else None
        if recorder:
            recorder.on_cycle(cycle, lessons)
        if monitor:
            monitor.on_cycle(cycle, lessons)

    engine.watch_drafts(tap.on_states, on_cycle, with_context=teaches)

    def probe() -> None:
        if monitor is not None:
            if not engine.probe(monitor.rehearse()):
                raise RdkError("the drafter's last step does not go through RDK's head")
            tap.mark()

    return probe


def _draft_with(name: str, options: Options, engine: Engine) -> Head:
    started = time.monotonic()
    if options.is_auto:
        head: Head = from_weights(name, engine.output_layer())
        logger.info("RDK fitted a sketch from the weights in %.1f s", time.monotonic() - started)
    else:
        head = _make_head(name, options, engine)
    if options.learns and name == "boosted" and isinstance(head, BoostedHead):
        head = open_to_context(head)
    engine.draft_with(head)
    logger.info("RDK drafts with the %s head: %.1f MB a step", name, head.bytes_per_step / 1e6)
    if (restored := len(head.output) - len(head.weight)) or head.takes_context:
        back = WINDOW * head.takes_context
        logger.info("RDK restores %d rows here, and looks %d tokens back", restored, back)
    if (shard := head.output.shard) is not None:
        logger.info("RDK scans %d of the head's %d rows here", len(head.weight), shard.total)
    return head


def _is_fitted(name: str) -> bool:
    """Whether this head belongs to one drafter."""
    return name in HEADS and HEADS[name].needs in ("sketch", "boost")


def _make_head(name: str, options: Options, engine: Engine) -> Head:
    output = engine.output_layer()
    bundle = None if options.bundle is None else open_bundle(options.bundle)
    if bundle and _is_fitted(name):
        built, served = bundle.about.models, engine.models
        marks = marks_of(served.draft or served.target, engine.draft_revision)
        # Format 1 cannot tell an MTP layer in a folder of its own from an EAGLE drafter.
        kinds = {built.algorithm, served.algorithm}
        other_kind = len(kinds) > 1 and kinds != {"EAGLE", "NEXTN"}
        if other_kind or differ(bundle.about.draft_marks, marks):
            raise RdkError(
                f"{bundle.path} was built for another drafter, {built.draft} ({built.algorithm}): "
                f"run `rdk build` for {served.draft}"
            )
    return make_head(
        head_class(name),
        output,
        Shelf(bundle) if bundle else None,
        read_map(Path(options.token_map), output.vocab_size).ids if options.token_map else None,
        None if options.probs is None else load_probs(Path(options.probs), output.vocab_size),
        sampled=engine.samples_drafts,
    )
