"""What a server says of its RDK head: in its log, in `/metrics` and in `/server_info`."""

import logging
import time
from collections import Counter
from typing import Any

logger = logging.getLogger(__name__)

PARTS = ("tap", "audit", "learner", "recorder")  # each can stop, while the server goes on
OUTCOMES = ("taken", "worse", "failed")  # of a refit
_SUMMARY = 300  # seconds between two summaries in the log
_COUNTS = {
    "audited_states": "States on which the head was compared with the exact one.",
    "accepted_drafts": "Drafted tokens that the target accepted.",
    "accepted_outside_vocabulary": "Accepted drafts that the drafter's own vocabulary lacks.",
}


class Status:
    def __init__(
        self, head: str | None, rank: int | None, bundle: str | None, metrics: bool
    ) -> None:
        self._about = {"head": head, "rank": rank, "bundle": bundle}
        self._counts, self._refits = Counter[str](), Counter[str]()
        self._agreement: float | None = None
        self._stopped: dict[str, str] = {}
        self._logged_at = -float("inf")
        self._series = _series(self._about) if metrics else {}

    def to_json(self) -> dict[str, Any]:
        counts = {name: self._counts[name] for name in _COUNTS}
        refits = {outcome: self._refits[outcome] for outcome in OUTCOMES}
        state = {"agreement": self._agreement, "refits": refits, "stopped": dict(self._stopped)}
        return self._about | counts | state

    def accepted(self, drafts: int, outside: int) -> None:
        """Both count from the server's start."""
        totals = {"accepted_drafts": drafts, "accepted_outside_vocabulary": outside}
        for name, total in totals.items():
            self._count(name, total - self._counts[name])

    def set_stopped(self, part: str, cause: str | None) -> None:
        """With no cause, it runs."""
        self._stopped.pop(part, None)
        self._stopped |= {part: cause} if cause else {}
        if self._series:
            self._series["stopped"].labels(part).set(cause is not None)

    def _count(self, name: str, more: int) -> None:
        self._counts[name] += more
        if self._series:
            self._series[name].inc(more)

    def refitted(self, outcome: str) -> None:
        self._refits[outcome] += 1
        if self._series:
            self._series["refits"].labels(outcome).inc()

    def audited(self, states: int, agreement: float) -> None:
        self._agreement = agreement
        self._count("audited_states", states)
        if self._series:
            self._series["agreement"].labels(self._about["head"]).set(agreement)
        if time.monotonic() - self._logged_at >= _SUMMARY:
            self._logged_at = time.monotonic()
            logger.info(
                "RDK: the %s head agrees with the exact one at %.1f%% of recent states; %d drafts "
                "accepted, %d of them outside the drafter's vocabulary; %d refits taken",
                *(self._about["head"], 100 * agreement, self._counts["accepted_drafts"]),
                *(self._counts["accepted_outside_vocabulary"], self._refits["taken"]),
            )


def _series(about: dict[str, Any]) -> dict[str, Any]:
    """The engine has set up prometheus_client so that its own endpoint serves them."""
    import prometheus_client as prometheus

    def gauge(name: str, text: str, labels: list[str]) -> Any:
        return prometheus.Gauge(name, text, labels, multiprocess_mode="mostrecent")

    labels = {name: "" if value is None else value for name, value in about.items()}
    gauge("rdk_head_info", "The head that drafts.", list(labels)).labels(**labels).set(1)
    series = {name: prometheus.Counter(f"rdk_{name}", text) for name, text in _COUNTS.items()}
    refits = prometheus.Counter("rdk_refits", "Refits of the head, by outcome.", ["outcome"])
    for outcome in OUTCOMES:
        refits.labels(outcome)
    stopped = gauge("rdk_stopped", "1 for a part of RDK that an error has stopped.", ["part"])
    for part in PARTS:
        stopped.labels(part).set(0)
    text = "The share of recent states at which the head's top token is the exact head's."
    agreement = gauge("rdk_audit_agreement", text, ["head"])
    return series | {"refits": refits, "agreement": agreement, "stopped": stopped}
