from tests.support.requirements import assert_pip_would_keep


def test_our_ranges_admit_vllm_and_its_pins():
    assert_pip_would_keep("vllm")
