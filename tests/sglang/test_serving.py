"""`sglang serve` over HTTP, with the line that `rdk build` prints."""

import json
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from rdk import RdkError
from rdk.store.record import read_record
from tests.support.decoding import PROMPTS, plain_greedy
from tests.support.server import printed_line, serving

pytestmark = [pytest.mark.sglang, pytest.mark.xdist_group("serving")]


@pytest.fixture(scope="module")
def running(bundles, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with serving(
        printed_line(bundles("small")), folder, speculative_rdk_record=folder / "record"
    ) as server:
        assert "RDK drafts with the boosted head" in server.log
        yield server


@pytest.fixture
def server(running):
    return running.post, running.log_file.parent


def ask(post, **more):
    return post(
        "/generate",
        input_ids=PROMPTS[0],
        sampling_params=dict(temperature=0, max_new_tokens=48),
        **more,
    )


def test_answers_and_streams(server, bundles):
    post, expected = server[0], plain_greedy(bundles("small"))[0]
    answer = ask(post).json()
    assert answer["output_ids"] == expected
    assert answer["meta_info"]["spec_verify_ct"] < 32
    events = [
        line[6:] for line in ask(post, stream=True).text.splitlines() if line.startswith("data: {")
    ]
    assert len(events) > 1
    assert json.loads(events[-1])["text"] == answer["text"]


def test_saves_its_record_when_idle(server, bundles):
    post, folder = server
    ask(post)
    for _ in range(120):
        time.sleep(0.5)
        with suppress(RdkError):  # the first file may hold tokens, and no states yet
            counts = read_record(folder / "record").calibration.fit.counts
            if counts[plain_greedy(bundles("small"))[0]].all():
                return
    pytest.fail("the answer's tokens never reached the record")


def test_a_weight_update_that_changes_the_head_is_reported(server, tiny, bundles, tmp_path):
    post, draft = server[0], Path(bundles("small").about.models.draft)
    same = post("/update_weights_from_disk", model_path=str(tiny.target)).json()
    assert same["success"] and "RDK" not in same["message"]  # both tiny models have one head

    changed = shutil.copytree(draft, tmp_path / "changed")
    tensors = load_file(changed / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].roll(1, 0)
    save_file(tensors, changed / "model.safetensors")
    reply = post("/update_weights_from_disk", model_path=str(changed)).json()
    assert reply["success"] and "no longer matches the weights" in reply["message"]
    post("/update_weights_from_disk", model_path=str(tiny.target))


def test_a_record_that_is_moved_away_begins_anew_and_sigterm_loses_nothing(running, tmp_path):
    """The last test of this server."""
    record = running.log_file.with_name("record")
    running.answer(PROMPTS[0], 10)
    running.post("/flush_cache")
    before = read_record(record.rename(tmp_path / "moved")).calibration.fit.counts.sum()
    running.answer(PROMPTS[1], 7)
    running.post("/flush_cache")
    assert read_record(record).calibration.fit.counts.sum() == 7

    running.answer(PROMPTS[2], 9)
    os.killpg(running.process.pid, signal.SIGTERM)
    running.process.wait(120)
    assert read_record(record).calibration.fit.counts.sum() == 7 + 9
    assert read_record(tmp_path / "moved").calibration.fit.counts.sum() == before
