"""What is refused before any of SGLang's processes starts."""

from types import SimpleNamespace

import pytest
import torch

from rdk import RdkError
from rdk.sglang.flags import check, take
from rdk.store.bundle import MAPS, PROBS


@pytest.fixture
def checked(bundles, tiny):
    def run(server=None, **flags):
        usual = dict(
            speculative_algorithm="EAGLE",
            speculative_token_map=None,
            pp_size=1,
            model_path=str(tiny.target),
            trust_remote_code=False,
        )
        check(
            take({f"speculative_{k}": v for k, v in flags.items()}),
            SimpleNamespace(**usual | (server or {})),
        )

    return run


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        (dict(speculative_algorithm=None), "needs --speculative-algorithm"),
        (dict(speculative_algorithm="NGRAM"), "not NGRAM"),
        (dict(speculative_algorithm="UNO"), "another head would change the output"),
        (dict(speculative_algorithm="DSPARK"), "adds a bias to the logit of every token"),
        (dict(disaggregation_mode="decode"), "PD disaggregation"),
        (dict(enable_nvidia_megakernel=True), "--enable-nvidia-megakernel would bypass"),
        (dict(pp_size=2), "pipeline"),
        (dict(speculative_token_map="map.pt"), "takes no token map"),
    ],
)
def test_servers_that_the_sketch_cannot_serve(checked, bundles, server, cause):
    with pytest.raises(RdkError, match=cause):
        checked(server, rdk_head=bundles("eagle").path)


def test_flags_that_lack_something(checked, bundles, tmp_path):
    with pytest.raises(RdkError, match="needs a token map"):
        checked(weaker_drafter_probs=bundles("eagle").path / PROBS)
    with pytest.raises(RdkError, match="unknown head 'best'"):
        checked(rdk_method="best")
    with pytest.raises(RdkError, match="no manifest"):
        checked(rdk_head=tmp_path)


def test_any_map_is_checked_once_a_flag_of_ours_is_in_use(checked, bundles, tmp_path, caplog):
    server = dict(speculative_token_map=str(tmp_path / "map.pt"))
    torch.save([5, 4096], tmp_path / "map.pt")
    with pytest.raises(RdkError, match="id 4096, out of range"):
        checked(server, rdk_record=tmp_path)
    torch.save([5, 6], tmp_path / "map.pt")
    checked(server, rdk_record=tmp_path)
    assert "stop tokens are missing" in caplog.text
    caplog.clear()
    checked(
        dict(speculative_token_map=str(bundles("eagle").path / MAPS["var"])), rdk_record=tmp_path
    )
    assert not caplog.text


def test_probabilities_are_no_map_and_a_map_is_no_probabilities(checked, bundles):
    probs, token_map = (str(bundles("eagle").path / name) for name in (PROBS, MAPS["freq"]))
    with pytest.raises(RdkError, match="given as the token map, but it holds the probabilities"):
        checked(dict(speculative_token_map=probs), rdk_method="pruned")
    with pytest.raises(RdkError, match="given as the probabilities, but it holds the token map"):
        checked(dict(speculative_token_map=token_map), weaker_drafter_probs=token_map)
