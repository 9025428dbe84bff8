"""The line that `rdk push` prints, on a machine that has never seen the bundle."""

import pytest

from tests.support.commands import run
from tests.support.decoding import PROMPTS, plain_greedy
from tests.support.server import serving

pytestmark = [pytest.mark.sglang, pytest.mark.matrix]


def test_the_server_fetches_a_private_bundle(hub, bundles, tmp_path):
    printed = run("push", (bundle := bundles("eagle3")).path, "acme/heads").stdout
    (line,) = [line for line in printed.splitlines() if "sglang serve" in line]
    with serving(f"HF_HUB_OFFLINE=0 {line}", tmp_path) as server:
        answer, length = server.answer(PROMPTS[0], 48)
    assert answer == plain_greedy(bundle)[0] and length > 1.2
    assert "RDK drafts with the boosted head" in server.log
    assert any(verb == "GET" and "sketch" in path for verb, path in hub.requests)
