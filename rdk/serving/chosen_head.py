"""The head that a server's options ask for: checking its files, and making it."""

import logging
import time
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from rdk.errors import RdkError
from rdk.evaluate.cards import Card
from rdk.evaluate.head_time import sketch_pays
from rdk.heads.boosted.boosted_head import BoostedHead
from rdk.heads.head import Head
from rdk.heads.registry import HEADS, head_class
from rdk.heads.sketch.setting import Setting, safe_rank, shapes
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.kernels import ALL_UP_TO
from rdk.kernels.context import WINDOW
from rdk.maps.checks import load_probs
from rdk.maps.load import read_map
from rdk.models.marks import marks_of
from rdk.ranks import Ranks
from rdk.serving.auto import ADDITIONS, from_weights, open_to_context
from rdk.serving.engine import Engine, Options
from rdk.store.bundle import open_bundle
from rdk.store.contents import restored_of, sketch_of
from rdk.store.hub import is_repo, located
from rdk.store.manifest import differ
from rdk.store.materials import Shelf, make_head
from rdk.store.origin import Origin

logger = logging.getLogger(__name__)

_MANY = 1024  # rows of a draft step


def check_files(options: Options, model: str, trust_remote_code: bool = False) -> None:
    """What can be refused before any weights are loaded. Only files make it read the target's."""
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
    if uses_map or not (options.bundle is None or options.is_auto):
        _check_against(options, name, model, trust_remote_code)


def _check_against(options: Options, name: str, model: str, trust_remote_code: bool) -> None:
    from rdk.models.source import ModelSource
    from rdk.store.verdict import judge

    target = ModelSource(model, trust_remote_code)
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


def pinned(options: Options, ranks: Ranks) -> Options:
    """A bundle on the hub at the first rank's commit: its `main` may move while a server starts."""
    if options.bundle is None or not is_repo(options.bundle):
        return options
    commit = ranks.gather(None if ranks.rank else located(options.bundle).name)[0]
    return replace(options, bundle=f"{options.bundle.partition('@')[0]}@{commit}")


def chosen_head(name: str, options: Options, engine: Engine) -> Head:
    started = time.monotonic()
    if options.is_auto:
        head: Head = from_weights(name, engine.output_layer())
        logger.info("RDK fitted a sketch from the weights in %.1f s", time.monotonic() - started)
    else:
        head = _from_files(name, options, engine)
    if options.learns and name == "boosted" and isinstance(head, BoostedHead):
        head = open_to_context(head)
    logger.info("RDK drafts with the %s head: %.1f MB a step", name, head.bytes_per_step / 1e6)
    if (restored := len(head.output) - len(head.weight)) or head.takes_context:
        back = WINDOW * head.takes_context
        logger.info("RDK restores %d rows here, and looks %d tokens back", restored, back)
    if (shard := head.output.shard) is not None:
        logger.info("RDK scans %d of the head's %d rows here", len(head.weight), shard.total)
    if isinstance(head, SketchHead) and engine.device.type == "cuda" and not restored:
        _choose_by_rows(head, lasting_setting(head, options))
    return head


def lasting_setting(head: SketchHead, options: Options) -> Setting:
    """`auto` begins at full rank, until it has seen enough states."""
    return head.setting._replace(rank=safe_rank(head.dim)) if options.is_auto else head.setting


def _choose_by_rows(head: SketchHead, setting: Setting) -> None:
    """By the model of their times, and not by a clock, so that all ranks and all starts agree."""
    layer, name = head.output, torch.cuda.get_device_name(head.output.device)
    size = layer.shard.widest(len(layer), layer.device) if layer.shard else len(layer)
    setting = setting._replace(hot=max(shapes(size))[0]) if layer.shard else setting
    card = Card.known_as(name) or Card.named("H100")
    pays = cache(partial(sketch_pays, card, size, layer.dim, layer.row_bytes / layer.dim, setting))

    def here(rows: int, top_only: bool) -> bool:
        """Outside a graph, as after a prefill, its launches cost the host more than it saves."""
        is_cheap = rows > ALL_UP_TO or torch.cuda.is_current_stream_capturing()
        return is_used and pays(rows, top_only) and is_cheap

    # One that would pay for large batches alone is never used, as the audit takes small ones.
    is_used = pays(1, True)
    head.sketch_pays, head.sketch_is_used = here, is_used
    for top_only, drafts in ((True, "greedy chains"), (False, "trees and sampled drafts")):
        if rows := next((rows for rows in range(1, _MANY) if not pays(rows, top_only)), None):
            logger.info("RDK uses the exact head for %s at %d rows: it is faster", drafts, rows)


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
