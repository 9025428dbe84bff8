"""RDK's bookkeeping never ends a server, and never spoils its head."""

import logging
from functools import partial

import prometheus_client as prometheus
import pytest
import torch

import rdk
from rdk.serving import recorder
from rdk.serving.status import PARTS
from rdk.store.record import has_traffic
from tests.support.records import recorded, server, states, wait_until

pytestmark = pytest.mark.usefixtures("in_process")
CAUSE = "OutOfMemoryError: CUDA out of memory"


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.fixture
def metrics(monkeypatch):
    registry = prometheus.CollectorRegistry()
    for kind in ("Gauge", "Counter"):
        monkeypatch.setattr(prometheus, kind, partial(getattr(prometheus, kind), registry=registry))
    return registry.get_sample_value


def busy(engine, seed):
    engine.runtime.started(0, [1, 2])
    engine.serve(states(768, seed))
    engine.rest()
    engine.flush()


def errors(caplog):
    return [own.getMessage() for own in caplog.records if own.levelno >= logging.ERROR]


@pytest.mark.parametrize(
    ("part", "place"),
    [
        ("tap", "kernels.context.History.start"),
        ("tap", "serving.tap.Tap.note"),
        ("tap", "serving.tap.Tap.verified"),
        ("tap", "serving.tap.Tap.take"),
        ("tap", "serving.tap.Tap._on_host"),
        ("audit", "serving.audit.Audit.logits"),
        ("audit", "serving.audit.Audit.collect"),
        ("learner", "serving.learner.Learner.add"),
        ("learner", "serving.learner.Learner.start"),
        ("recorder", "serving.recorder.entry_of"),
        ("recorder", "store.record.RecordWriter.append"),
    ],
)
def test_an_error_stops_its_part_alone_and_is_told_once(
    part, place, tmp_path, monkeypatch, caplog, metrics
):
    monkeypatch.setattr(recorder, "_EVERY", 3600)
    engine = server(tmp_path, "auto", has_metrics=True)
    assert [metrics("rdk_stopped", {"part": name}) for name in PARTS] == [0] * len(PARTS)
    monkeypatch.setattr(f"rdk.{place}", out_of_memory)
    for seed in range(3):
        busy(engine, seed)

    status, stopped = engine.status(), set(PARTS) if part == "tap" else {part}  # all need the tap
    assert status["stopped"] == dict.fromkeys(stopped, CAUSE)
    assert {name for name in PARTS if metrics("rdk_stopped", {"part": name})} == stopped
    assert errors(caplog) == [
        f"RDK's {part} has stopped, and the server goes on without it: {CAUSE}"
    ]
    if part != "tap":
        assert bool(status["audited_states"]) == (part != "audit")
        assert any(status["refits"].values()) == (part != "learner")
        assert has_traffic(tmp_path) == (part != "recorder")
        assert part == "recorder" or recorded(tmp_path)[1] == 3 * 768
    wanted = engine.output.logits(probes := states(64, 9)).argmax(1)
    assert (engine.head.argmax(probes) == wanted).float().mean() > 0.9


def test_an_error_on_the_recorders_own_thread(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "_EVERY", 0.01)
    monkeypatch.setattr(recorder, "entry_of", out_of_memory)
    engine = server(tmp_path)
    wait_until(lambda: engine.serve(states(256)) or engine.status()["stopped"])
    engine.serve(states(512))
    assert engine.status()["stopped"] == {"recorder": CAUSE} and len(errors(caplog)) == 1


def test_a_tap_that_fails_at_start_up_is_named_by_the_probe(tmp_path, monkeypatch):
    engine = server(tmp_path, "auto")
    monkeypatch.setattr("rdk.serving.tap.Tap.note", out_of_memory)
    before = engine.runtime.steps()
    engine.serve(states(16))
    with pytest.raises(rdk.RdkError, match=CAUSE):
        engine.runtime.check_drafted(before, 1)
