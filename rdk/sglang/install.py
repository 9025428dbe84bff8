"""Putting the head, and the recording, into a scheduler as it starts."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rdk.bundle import Bundle, open_bundle
from rdk.errors import RdkError
from rdk.files import model_reference
from rdk.heads.base import Head
from rdk.heads.fingerprint import Fingerprint
from rdk.heads.loading import fitted_to, head_class, make_head
from rdk.heads.sketch.sharded import ShardedSketchHead
from rdk.heads.sketch.storage import load_sketch
from rdk.manifest import Models
from rdk.maps.checks import load_probs
from rdk.maps.reading import read_map
from rdk.models.identity import differ, marks_of
from rdk.records import RecordManifest, RecordWriter
from rdk.sglang.flags import Flags, local_map
from rdk.sglang.internals import Server
from rdk.stats.recorder import Recorder
from rdk.stats.recording import IDLE_SECONDS, Recording

logger = logging.getLogger(__name__)


@contextmanager
def installing(flags: Flags, scheduler: Any) -> Iterator[None]:
    """Wraps the step in which the scheduler loads its models and captures their graphs."""
    server = Server(scheduler)
    method = flags.method(server.token_map)

    def install() -> None:
        if method is not None:
            head = _make_head(method, flags, server)
            server.draft_with(head)
            _report_changed_weights(server)
            logger.info(
                "RDK drafts with the %s head: %.1f MB a step", method, head.bytes_per_step / 1e6
            )
        if flags.speculative_rdk_record is not None:
            _start_recording(Path(flags.speculative_rdk_record), server)
            logger.info("RDK records the drafter's states in %s", flags.speculative_rdk_record)

    server.prepare(own_head=method is not None, on_ready=install)
    yield
    server.check_not_bypassed()


def _make_head(method: str, flags: Flags, server: Server) -> Head:
    folder, probs = flags.speculative_rdk_head, flags.speculative_weaker_drafter_probs
    bundle = None if folder is None else open_bundle(folder)
    if method == "sketch" and bundle is not None:
        if differ(bundle.about.draft_marks, marks_of(server.draft, server.draft_revision)):
            raise RdkError(
                f"{folder} was built for another drafter, {bundle.about.models.draft}: "
                f"run `rdk build` for {server.draft}"
            )
        if server.shard().gather:
            return _sharded_sketch(bundle, server)
    output = server.output_layer(whole=True)
    return make_head(
        head_class(method),
        output,
        bundle,
        read_map(local_map(server.token_map), output.vocab_size).ids if server.token_map else None,
        None if probs is None else load_probs(Path(probs), output.vocab_size),
    )


def _sharded_sketch(bundle: Bundle, server: Server) -> Head:
    shard = server.shard()
    assert shard.gather is not None
    fitted, fingerprint = load_sketch(bundle)
    own = fingerprint.rows(shard.start, shard.start + len(shard.weight))
    own.check(shard.weight, f"the sketch in {bundle.path}")
    logger.info(
        "RDK scans %d of the head's %d rows on this rank", len(own.marks), len(fingerprint.marks)
    )
    head = ShardedSketchHead(shard.weight, fitted, shard.start, shard.gather)
    return fitted_to(server.output_layer(whole=False), head)


def _start_recording(folder: Path, server: Server) -> None:
    output = server.output_layer(whole=True)  # every rank must take part in gathering it
    if not server.is_first_rank:
        return
    about = RecordManifest(
        models=Models(
            model_reference(server.target), model_reference(server.draft), server.algorithm
        ),
        serving=server.serving,
        vocab_size=output.vocab_size,
        shaping=output.shaping,
        draft_marks=marks_of(server.draft, server.draft_revision),
    )
    # The writer may need the head again. Gathered from all ranks, it would crowd this one's card.
    kept = replace(output, weight=output.weight.cpu()) if server.shard().gather else output
    writer = RecordWriter(folder, kept, about)
    recorder = Recorder(output.weight, output.vocab_size)
    recording = Recording(recorder, writer.save, server.steps, server.topk)
    server.watch_drafts(recording.on_states, recording.on_cycle)
    server.watch_requests(
        recorder.add_tokens, lambda: recording.save(IDLE_SECONDS), lambda: recording.save(0)
    )


def _report_changed_weights(server: Server) -> None:
    """Refitting would need new hidden states too, so a stale head is reported and kept."""
    fingerprint = Fingerprint.of(server.shard().weight)

    def check() -> str | None:
        try:
            fingerprint.check(server.shard().weight, "the head")
        except RdkError:
            remark = (
                "RDK's draft head no longer matches the weights. Output stays right, but fewer "
                "drafts will be accepted: run `rdk build` on the new weights, and restart."
            )
            logger.error(remark)
            return remark
        return None

    server.after_weight_updates(check)
