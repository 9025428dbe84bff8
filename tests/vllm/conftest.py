import functools

import pytest

import rdk
from tests.support import vllm
from tests.support.smol import SMOL


@pytest.fixture(scope="session", autouse=True)
def engines():
    vllm.set_up()


@pytest.fixture(scope="session")
def trained(outside_data, tmp_path_factory):
    """`trained(name)`: a bundle for SmolLM2-135M with that trained drafter, built on first use."""

    @functools.cache
    def build(name):
        draft, out = outside_data / "drafters" / name, tmp_path_factory.mktemp(name) / "bundle"
        return rdk.build(SMOL, out, draft=draft, tokens=20_000 if vllm.ON_GPU else 1000)

    return build
