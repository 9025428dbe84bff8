"""A live update of the weights, while a refit is under way."""

import pytest

from rdk.output_layer import OutputLayer
from rdk.serving import refit
from rdk.serving.engine import Options
from tests.support.mock_engine import MockEngine
from tests.support.records import states


def agreement(engine):
    wanted = engine.output.logits(probes := states(256, 9)).argmax(1)
    return (engine.head.argmax(probes) == wanted).float().mean()


@pytest.mark.parametrize("begins", ["before the update", "between its pieces"])
def test_a_refit_to_the_old_weights_is_dropped(begins, monkeypatch, in_process):
    monkeypatch.setattr(refit, "_ENOUGH", 2)  # so that every refit makes a sketch
    engine = MockEngine(Options("auto", "sketch"), OutputLayer.of(states(4096, 99)))
    runtime, first = engine.runtime, engine.head.fitted
    if begins == "between its pieces":  # vLLM may serve between them
        runtime.weights_changing()
    for rows in states(2048).split(16):  # until a refit has begun, and ended
        if not runtime._learner.is_done(None):
            engine.serve(rows)
    assert runtime._learner.is_done()
    if begins == "before the update":
        runtime.weights_changing()
    engine.output.weight.copy_(states(4096, 98))
    runtime.weights_changed()

    engine.serve(states(256, 1))
    assert not any(engine.status()["refits"].values()) and engine.head.fitted is first
    assert agreement(engine) < 0.5
    engine.serve(states(1024, 2))
    engine.rest()
    assert engine.status()["refits"]["taken"] and agreement(engine) > 0.95
