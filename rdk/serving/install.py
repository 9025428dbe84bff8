"""Putting the head, and the recorder, into an engine as it starts."""

import logging
from dataclasses import replace
from pathlib import Path

from rdk.errors import RdkError
from rdk.heads.head import Head
from rdk.heads.registry import HEADS, head_class
from rdk.kernels.context import WINDOW
from rdk.maps.checks import load_probs
from rdk.maps.load import read_map
from rdk.models.marks import marks_of
from rdk.models.source import ModelSource
from rdk.serving.engine import Engine, Options
from rdk.serving.recorder import start_recording
from rdk.store.bundle import open_bundle
from rdk.store.contents import restored_of, sketch_of
from rdk.store.fingerprint import Fingerprint
from rdk.store.manifest import differ
from rdk.store.materials import Shelf, make_head
from rdk.store.origin import Origin
from rdk.store.verdict import judge

logger = logging.getLogger(__name__)


def check_files(options: Options, target: ModelSource) -> None:
    """What can be refused before any weights are loaded."""
    if (name := options.head) is None:
        return
    uses_map = head_class(name).uses_map
    if not uses_map and (options.token_map or options.probs is not None):
        raise RdkError(f"the {name} head takes no token map or probabilities: name another")
    if uses_map and not options.token_map and options.bundle is None:
        raise RdkError(f"the {name} head needs a token map, or a bundle")
    vocabulary, notes = target.vocabulary_at_best()
    if options.bundle is not None:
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


def install(options: Options, engine: Engine) -> None:
    if (name := options.head) is not None:
        engine.draft_with(head := _make_head(name, options, engine))
        _report_changed_weights(engine)
        logger.info("RDK drafts with the %s head: %.1f MB a step", name, head.bytes_per_step / 1e6)
        if (restored := len(head.output) - len(head.weight)) or head.takes_context:
            back = WINDOW * head.takes_context
            logger.info("RDK restores %d rows here, and looks %d tokens back", restored, back)
        if (shard := head.output.shard) is not None:
            logger.info("RDK scans %d of the head's %d rows here", len(head.weight), shard.total)
    if options.record is not None:
        start_recording(Path(options.record), engine)
        logger.info("RDK records the drafter's states in %s", options.record)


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


def _report_changed_weights(engine: Engine) -> None:
    """Refitting would need new hidden states too, so a stale head is reported and kept."""
    fingerprint = Fingerprint.of(replace(engine.output_layer(), shard=None))

    def check() -> str | None:
        try:
            fingerprint.check(replace(engine.output_layer(), shard=None), "the head")
        except RdkError:
            remark = (
                "RDK's draft head no longer matches the weights. Output stays right, but fewer "
                "drafts will be accepted: run `rdk build` on the new weights, and restart."
            )
            logger.error(remark)
            return remark
        return None

    engine.after_weight_updates(check)
