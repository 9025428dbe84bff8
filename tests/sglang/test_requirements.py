import pytest

from tests.support.requirements import assert_pip_would_keep

pytestmark = pytest.mark.sglang


def test_our_ranges_admit_sglang_and_its_pins():
    assert_pip_would_keep("sglang")
