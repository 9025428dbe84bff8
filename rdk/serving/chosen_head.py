"""The head that a server's options ask for: checking its files, and making it."""

import logging
import time
from pathlib import Path

from rdk.errors import RdkError
from rdk.heads.boosted.boosted_head import BoostedHead
from rdk.heads.head import Head
from rdk.heads.registry import HEADS, head_class
from rdk.maps.checks import load_probs
from rdk.maps.load import read_map
from rdk.models.marks import marks_of
from rdk.models.source import ModelSource
from rdk.serving.auto import ADDITIONS, from_weights, open_to_context
from rdk.serving.engine import Engine, Options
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


def chosen_head(name: str, options: Options, engine: Engine) -> Head:
    started = time.monotonic()
    if options.is_auto:
        head: Head = from_weights(name, engine.output_layer())
        logger.info("RDK fitted a sketch from the weights in %.1f s", time.monotonic() - started)
    else:
        head = _from_files(name, options, engine)
    if options.learns and name == "boosted" and isinstance(head, BoostedHead):
        return open_to_context(head)
    return head


def _is_fitted(name: str) -> bool:
    """Whether this head belongs to one drafter."""
    return name in HEADS and HEADS[name].needs in ("sketch", "boost")


def _from_files(name: str, options: Options, engine: Engine) -> Head:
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
