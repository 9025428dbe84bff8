import pytest

from tests.support.engine import environment


@pytest.fixture
def engine_environment(monkeypatch):
    """For library calls that start SGLang on the CPU themselves."""
    for name in ("TRITON_INTERPRET", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment("cpu").items():
        monkeypatch.setenv(name, value)
