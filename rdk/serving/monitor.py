"""All that RDK does between two cycles of a server: audit, count, learn and report."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from rdk.errors import RdkError, first_line
from rdk.heads.head import Head
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.output_layer import OutputLayer
from rdk.serving.audit import FITTED, Audit
from rdk.serving.auto import recorded_lessons
from rdk.serving.engine import Cycle, Engine, Options
from rdk.serving.learner import Learner
from rdk.serving.refit import Refit
from rdk.serving.status import Status
from rdk.serving.tap import WATCHED, Lessons, Tap
from rdk.store.fingerprint import Fingerprint

logger = logging.getLogger(__name__)

_ADVICE = "Build it again on such traffic, or let it refit itself while it serves."


def start_monitor(head: Head, options: Options, engine: Engine, tap: Tap) -> "Monitor":
    output, sketch = engine.output_layer(), head if isinstance(head, SketchHead) else None
    rank = sketch.setting.rank if sketch else None
    status = Status(str(options.head), rank, options.bundle, engine.has_metrics)
    learner = Learner(sketch, tap, engine.samples_drafts) if sketch and options.learns else None
    monitor = Monitor(output, tap, audit := Audit(head, output), status, learner)
    if options.is_auto:
        audit.begin_anew(0.0)  # nothing is expected of it before it has seen a state
    if learner and options.record is not None:
        monitor.begin_with(recorded_lessons(Path(options.record)) if engine.is_first_rank else None)
    engine.describe(status.to_json)
    engine.watch_results(monitor.on_accepted, monitor.on_idle)
    engine.watch_weights(monitor.pause, learner.begin_anew if learner else _weights_check(engine))
    return monitor


class Monitor:
    def __init__(
        self, output: OutputLayer, tap: Tap, audit: Audit, status: Status, learner: Learner | None
    ) -> None:
        self._tap, self._audit, self._status, self._learner = tap, audit, status, learner
        self._foreign = output.foreign.tolist()
        self._paused = False

    def on_cycle(self, cycle: Cycle, lessons: Lessons | None) -> None:
        self._paused = False
        states = self._tap.states[: min(len(cycle.requests), WATCHED)]
        self._audited(lambda: self._audit.on_cycle(states))
        if self._learner and lessons:
            self._learner.add(lessons)
        self._learn(lambda learner: learner.tick(idle=False))

    def on_idle(self) -> None:
        if not self._paused:
            self._audited(self._audit.on_idle)
            self._learn(lambda learner: learner.tick(idle=True))

    def on_accepted(self, drafts: list[int]) -> None:
        outside = sum(map(self._foreign.__getitem__, drafts))
        self._status.count(accepted_drafts=len(drafts), accepted_outside_vocabulary=outside)

    def pause(self) -> None:
        """Touch no weights until the next cycle."""
        self._paused = True
        if self._learner:
            self._learner.settle()

    def rehearse(self) -> Tensor:
        """Compile and load every kernel before serving begins. Returns the states that it used."""
        self._audit.agrees()
        if self._audit.states.is_cuda:
            self._learn(Learner.rehearse)
        return self._audit.states

    def begin_with(self, lessons: Lessons | None) -> None:
        self._learn(lambda learner: learner.begin_with(lessons))

    def _audited(self, step: Callable[[], int]) -> None:
        audit = self._audit
        if not (states := step()):
            return
        self._status.audited(states, audit.agreement)
        if audit.has_fallen:
            logger.warning(
                "RDK: the head's agreement with the exact one has fallen to %.1f%%. Output stays "
                "right, but fewer drafts are accepted. %s",
                100 * audit.agreement,
                "It will be refitted." if self._learner else _ADVICE,
            )
            audit.begin_anew(None)  # it speaks again only if it falls from its new level
            if self._learner:
                self._learner.begin_anew()

    def _learn(self, step: Callable[[Learner], Refit | None]) -> None:
        try:
            new = step(self._learner) if self._learner else None
        except Exception as error:
            logger.error("RDK could not refit its head, and keeps it: %s", first_line(error))
            self._status.refitted("failed")
            return
        if new is not None:
            verb = "refitted its head" if new.is_new else "kept its head, as a refit was worse"
            logger.info("RDK %s: %s", verb, new.summary)
            self._status.refitted("taken" if new.is_new else "worse")
            self._audit.begin_anew(min(new.agreement, FITTED))


def _weights_check(engine: Engine) -> Callable[[], str | None]:
    """A head that cannot refit itself on new states is reported, and kept."""

    def own_rows() -> OutputLayer:
        return replace(engine.output_layer(), shard=None)

    fingerprint = Fingerprint.of(own_rows())

    def check() -> str | None:
        try:
            fingerprint.check(own_rows(), "the head")
        except RdkError:
            remark = (
                "RDK's draft head no longer matches the weights. Output stays right, but fewer "
                "drafts will be accepted: run `rdk build` on the new weights, and restart."
            )
            logger.error(remark)
            return remark
        return None

    return check
