"""RDK inside a running server. An engine's adapter tells it what happens, and it does the rest.

A state becomes a token through `draft`. The tap keeps a sample of those states, and `verified`
gives them the target's tokens. Every few cycles, `_exchange` hands that sample to the audit, the
recorder and the learner, and `_confer` has all ranks act alike on what came of it.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from rdk.errors import RdkError
from rdk.heads.head import Head
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.kernels.context import Context
from rdk.kernels.samples import ACCEPTED, FILLED, FOREIGN, REQUESTS
from rdk.ranks import Ranks
from rdk.serving.audit import FITTED, Audit, Findings
from rdk.serving.auto import recorded_lessons
from rdk.serving.chosen_head import chosen_head, lasting_setting, pinned
from rdk.serving.engine import Engine, Options
from rdk.serving.host import described
from rdk.serving.learner import Learner
from rdk.serving.recorder import Recorder, whole_head
from rdk.serving.room import KEPT
from rdk.serving.status import Status
from rdk.serving.tap import Taken, Tap
from rdk.store.fingerprint import Fingerprint
from rdk.store.record import OtherRecord

logger = logging.getLogger(__name__)

_TICK = 16  # cycles between two looks at anything but the tap's kernel
_YOUNG, _OLD = 64, 512  # cycles between two samples: soon after the start, and at most
_ADVICE = "Build it again on such traffic, or let it refit itself while it serves."
_OUTDATED = (
    "RDK's draft head no longer matches the weights. Output stays right, but fewer drafts will be "
    "accepted: run `rdk build` on the new weights, and restart."
)


class _Report(NamedTuple):
    """From one rank to all."""

    failures: dict[str, str]  # by part
    findings: Findings
    has_refitted: bool


class Runtime:
    """All ranks that share a drafter get the same events in the same order, and it decides by
    their count alone. No error of the tap, the audit, the learner or the recorder leaves it."""

    def __init__(self, options: Options, engine: Engine) -> None:
        self._engine, self._options, self._ranks = engine, options, Ranks.among(engine.ranks)
        output, options = engine.output_layer(), pinned(options, self._ranks)
        self.name = options.head
        # None while the engine's own head drafts, and we only record.
        self.head = head = None if self.name is None else chosen_head(self.name, options, engine)
        sketch = head if isinstance(head, SketchHead) else None
        rank = None if sketch is None else lasting_setting(sketch, options).rank
        self.status = Status(self.name, rank, self._options.bundle, engine.has_metrics)
        self._tap = Tap(output, engine.slots, options.learns or options.record is not None)
        self.history = self._tap.history
        self._audit = None if head is None else Audit(head, output)
        self._learner: Learner | None = None
        self._recorder: Recorder | None = None
        self._fingerprint: Fingerprint | None = None
        if sketch and rank and options.learns:
            self._learner = Learner(sketch, Ranks.among(engine.ranks), engine.samples_drafts, rank)
        elif head is not None:
            self._fingerprint = Fingerprint.of(replace(output, shard=None))
        self._failures: dict[str, str] = {}
        self._stopped: set[str] = set()
        self._requests = self._cycles = self._taken_at = self._sampled = 0
        self._gap, self._is_paused = _TICK, False
        # These are alike on all ranks, even on one whose part has just failed.
        self._has_taken = self._has_news = self._is_refitting = False
        if options.record is not None:
            self._open_record(Path(options.record))

    # What the engine tells it, on the stream that drafts.

    def started(self, slot: int, tokens: Sequence[int], is_traffic: bool = True) -> None:
        """A request has these tokens so far. Nothing is learnt from one that is not traffic."""
        self._requests += is_traffic
        with self._part("tap"):
            self.history.start(slot, tokens, self._requests % REQUESTS * is_traffic)

    def draft(self, hidden: Tensor, context: Context) -> Head | None:
        """The head for a draft step's [M, d] states. It may run inside a CUDA graph."""
        self.note(hidden, context)
        return self.head_given(context)

    def note(self, hidden: Tensor, context: Context) -> None:
        with self._part("tap"):
            self._tap.note(hidden, context)

    def head_given(self, context: Context) -> Head | None:
        return None if self.head is None else self.head.given(context)

    def verified(self, slots: Tensor, tokens: Tensor, counts: Tensor) -> None:
        """The first `counts` of the [B, n] `tokens` are each request's accepted drafts, and then
        the target's own token. Most cycles end at this one launch."""
        with self._part("tap"):
            self._tap.verified(slots, tokens, counts)
        self._cycles, self._is_paused = self._cycles + 1, False
        if self._learner:
            self._learner.positions += slots.shape[0]
        if self._cycles % _TICK == 0:
            self._exchange(take=self._cycles - self._taken_at >= self._gap)
            self._confer(idle=False)

    def answered(self, tokens: list[int]) -> None:
        if self._recorder:
            self._recorder.add_answer(tokens)

    def idle(self) -> None:
        if not self._is_paused:
            self._drain()
            self._confer(idle=True)

    def flush(self) -> None:
        """Save the record now. It waits for no other rank, so a server may call it as it stops."""
        if not self._is_paused:
            self._drain()
        if self._recorder:
            with self._part("recorder"):
                self._recorder.save()

    def weights_changing(self) -> None:
        """Or leaving the device. Nothing reads them until the next cycle."""
        if not self._is_paused:
            self._drain()
        self._is_paused = True
        if self._learner:
            self._learner.weights_changing()

    def weights_changed(self) -> str | None:
        """Returns a remark, if the head is for the old ones and cannot refit itself."""
        if self._learner:
            self._learner.weights_changed()
            self._begin_anew(0.0)
        if self._fingerprint is None:
            return None
        with self._part("audit"):
            try:
                self._fingerprint.check(replace(self._engine.output_layer(), shard=None), "")
            except RdkError:
                logger.error(_OUTDATED)
                return _OUTDATED
        return None

    # Start-up.

    def steps(self) -> list[int]:
        """Those that were drafted through it, at depth 0 and deeper. It waits for the device."""
        return self._tap.steps()

    def check_drafted(self, since: list[int], depths: int) -> None:
        """That a draft of this depth has gone through the head since `steps` gave that."""
        if cause := self._failures.get("tap"):
            raise RdkError(f"RDK cannot follow the engine's drafts: {cause}")
        if any(now == then for now, then in zip(self.steps()[:depths], since, strict=False)):
            raise RdkError("the engine drafts without RDK's head, by a path that RDK does not know")
        if self.head is not None:
            logger.info("RDK's probe: the engine's own drafts pass through the %s head", self.name)

    def rehearse(self) -> Tensor | None:
        """Compile and load every kernel before serving begins. Returns some states for a probe."""
        self._tap.take()
        self._tap.collect()
        if self._learner and self._engine.device.type == "cuda":
            self._learner.rehearse()
        if self._audit is None:
            return None
        self._audit.logits()
        return self._audit.states

    def _open_record(self, folder: Path) -> None:
        output, lessons, refusal = whole_head(self._engine), None, None
        if self._ranks.rank == 0:
            with self._part("recorder"):
                try:
                    self._recorder = Recorder(folder, output, self._engine)
                    logger.info("RDK records the drafter's states in %s", folder)
                except OtherRecord as error:
                    refusal = str(error)
            if self._learner and not refusal:
                lessons = recorded_lessons(folder, output.dim)
        refusal, lessons = self._ranks.gather((refusal, lessons))[0]
        if refusal:
            raise RdkError(refusal)
        if self._learner and lessons:
            with self._part("learner"):
                self._learner.begin_with(lessons)
        self._has_news = True
        self._confer(idle=False)

    # Between cycles.

    def _drain(self) -> None:
        if self._cycles > self._taken_at:
            self._exchange(take=True)
        self._exchange(take=False)

    def _exchange(self, take: bool) -> None:
        """Hand out the sample that was taken last, and take the next. No rank waits for another."""
        self._has_news, self._has_taken = self._has_news or self._has_taken, take
        if "tap" not in self._stopped:
            with self._part("tap"):
                if (taken := self._tap.collect()) is not None:
                    self._hand_out(taken)
                if take:
                    self._tap.take()
        if take:
            self._taken_at, self._gap = self._cycles, self._next_gap()

    def _hand_out(self, taken: Taken) -> None:
        self._sampled += taken.tally[FILLED]
        self.status.accepted(taken.tally[ACCEPTED], taken.tally[FOREIGN])
        if self._audit:
            with self._part("audit"):
                self._audit.offer(taken.states, self._cycles)
        for name, part in (("recorder", self._recorder), ("learner", self._learner)):
            if part and taken.lessons:
                with self._part(name):
                    part.add(taken.lessons)

    def _next_gap(self) -> int:
        """A record wants every state at first. The more there have been, the fewer are needed."""
        young = _TICK if self._options.record else min(2 * self._gap, _YOUNG)
        return min(max(young, _TICK * self._sampled // (2 * KEPT)), _OLD)

    def _confer(self, idle: bool) -> None:
        """The one place where ranks meet. Whether they do follows from what they all know."""
        is_due = self._learner is not None and self._learner.is_due(idle)
        if not (self._has_news or self._is_refitting or is_due):
            return
        reports = self._ranks.gather(self._report())
        self._has_news = False
        for part, cause in {k: x for report in reports for k, x in report.failures.items()}.items():
            if part not in self._stopped:  # the tap's kernels go on, for the context
                self._stop(part, cause)
        if self._audit and reports[0].findings:
            self._audited(self._audit, [report.findings for report in reports])
        if self._learner and all(report.has_refitted for report in reports):
            self._refitted(self._learner)
        if self._learner and self._learner.is_due(idle):
            self._is_refitting = True
            with self._part("learner"):
                self._learner.start()

    def _report(self) -> _Report:
        findings: Findings = []
        if self._audit:
            with self._part("audit"):
                findings = self._audit.collect()
        if self._recorder:
            with self._part("recorder"):
                self._recorder.check()
            self.status.set_stopped("recorder", self._recorder.failure)
        has_refitted = self._learner is not None and self._learner.is_done()
        failures, self._failures = self._failures, {}
        return _Report(failures, findings, has_refitted)

    def _audited(self, audit: Audit, findings: list[Findings]) -> None:
        audit.count(findings)
        self.status.audited(len(findings[0]), audit.agreement)
        if audit.has_fallen:
            logger.warning(
                "RDK: the head's agreement with the exact one has fallen to %.1f%%. Output stays "
                "right, but fewer drafts are accepted. %s",
                100 * audit.agreement,
                "It will be refitted." if self._learner else _ADVICE,
            )
            self._begin_anew(None)  # it speaks again only if it falls from its new level

    def _begin_anew(self, expected: float | None) -> None:
        if self._audit:
            self._audit.begin_anew(expected)
        if self._learner:
            self._learner.begin_anew()
            self._sampled, self._gap = 0, _TICK

    def _refitted(self, learner: Learner) -> None:
        self._is_refitting = False
        try:
            refit = learner.finish()
        except Exception as error:
            logger.error("RDK could not refit its head, and keeps it: %s", described(error))
            self.status.refitted("failed")
            return
        if refit is not None:
            verb = "refitted its head" if refit.is_taken else "kept its head, as no refit is better"
            logger.info("RDK %s: %s", verb, refit.verdict.summary)
            self.status.refitted("taken" if refit.is_taken else "worse")
            if self._audit:
                self._audit.begin_anew(min(refit.verdict.agreement, FITTED))

    @contextmanager
    def _part(self, name: str) -> Iterator[None]:
        """An error within stops that part, on all ranks, when they next meet."""
        try:
            yield
        except Exception as error:
            self._failures.setdefault(name, described(error))

    def _stop(self, part: str, cause: str) -> None:
        """The others need the tap."""
        logger.error("RDK's %s has stopped, and the server goes on without it: %s", part, cause)
        for name in ("tap", "audit", "learner", "recorder") if part == "tap" else (part,):
            self._stopped.add(name)
            self.status.set_stopped(name, cause)
        if part in ("tap", "audit"):
            self._audit = None
        if self._learner and part in ("tap", "learner"):
            self._learner.close()
            self._learner, self._is_refitting = None, False
        if self._recorder and part in ("tap", "recorder"):
            self._recorder.close()
            self._recorder = None
