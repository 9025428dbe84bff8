import pytest

from tests.support import vllm


@pytest.fixture(scope="session", autouse=True)
def engines():
    vllm.set_up()
