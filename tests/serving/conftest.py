import pytest

from rdk.serving import learner, recorder
from tests.support.mock_engine import InProcess


@pytest.fixture
def in_process(monkeypatch):
    for module in (learner, recorder):
        monkeypatch.setattr(module, "HostProcess", InProcess)


@pytest.fixture(autouse=True)
def recorders_end_with_their_test(monkeypatch):
    """A recorder's thread would else go on saving, and logging, during later tests."""
    made, begin = [], recorder.Recorder.__init__
    monkeypatch.setattr(recorder.Recorder, "__init__", lambda x, *a: begin(x, *a) or made.append(x))
    yield
    for own in made:
        own.close()
