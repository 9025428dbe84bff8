"""What a server says of its RDK head: in its log, in `/metrics` and in `/server_info`."""

import logging
import time
from collections import Counter
from typing import Any

logger = logging.getLogger(__name__)

OUTCOMES = ("taken", "worse", "failed")  # of a refit
_SUMMARY = 300  # seconds between two summaries in the log
_COUNTS = {
    "audited_states": "States on which the head was compared with the exact one.",
    "accepted_drafts": "Drafted tokens that the target accepted.",
    "accepted_outside_vocabulary": "Accepted drafts that the drafter's own vocabulary lacks.",
}


class Status:
    def __init__(self, head: str, rank: int | None, bundle: str | None, metrics: bool) -> None:
        self._about = {"head": head, "rank": rank, "bundle": bundle}
        self._counts, self._refits = Counter[str](), Counter[str]()
        self._agreement: float | None = None
        self._logged_at = -float("inf")
        self._series = _series(self._about) if metrics else {}

    def to_json(self) -> dict[str, Any]:
        counts = {name: self._counts[name] for name in _COUNTS}
        refits = {outcome: self._refits[outcome] for outcome in OUTCOMES}
        return self._about | counts | {"agreement": self._agreement, "refits": refits}

    def count(self, **more: int) -> None:
        self._counts.update(more)
        for name in more.keys() & self._series.keys():
            self._series[name].inc(more[name])

    def refitted(self, outcome: str) -> None:
        self._refits[outcome] += 1
        if self._series:
            self._series["refits"].labels(outcome).inc()

    def audited(self, states: int, agreement: float) -> None:
        self._agreement = agreement
        self.count(audited_states=states)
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
    text = "The share of recent states at which the head's top token is the exact head's."
    return series | {"refits": refits, "agreement": gauge("rdk_audit_agreement", text, ["head"])}
