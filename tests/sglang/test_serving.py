"""`sglang serve` over HTTP, with the line that `rdk build` prints."""

import json
import secrets
import shlex
import shutil
import socket
import sys
import time
from pathlib import Path

import pytest
import requests
from safetensors.torch import load_file, save_file

from rdk.records import read_record
from tests.support.commands import run
from tests.support.decoding import PROMPTS, plain_greedy
from tests.support.engine import DEFAULTS, as_flags, process

pytestmark = [pytest.mark.sglang, pytest.mark.xdist_group("serving")]


@pytest.fixture(scope="module")
def server(bundles, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = shlex.split(run("show", bundles("small").path).stdout.splitlines()[-1])
    assert line[:2] == ["sglang", "serve"]
    key = secrets.token_hex()  # SGLang wants one for weight updates
    more = DEFAULTS["cpu"] | dict(
        port=port, admin_api_key=key, speculative_rdk_record=folder / "record"
    )
    command = [str(Path(sys.executable).with_name("sglang")), *line[1:], *as_flags(more)]
    with process(command, "cpu", folder / "log") as child, requests.Session() as session:
        session.trust_env = False
        session.headers["Authorization"] = f"Bearer {key}"
        for _ in range(600):
            if "ready to roll" in (log := (folder / "log").read_text()):
                break
            assert child.poll() is None, log[-6000:]
            time.sleep(0.5)
        assert "RDK drafts with the sketch head" in log
        yield (
            (
                lambda path, **body: session.post(
                    f"http://127.0.0.1:{port}{path}", json=body, timeout=120
                )
            ),
            folder,
        )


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
        if list((folder / "record").glob("part-*")):
            counts = read_record(folder / "record").gathered.fit.counts
            if counts[plain_greedy(bundles("small"))[0]].all():
                return
    pytest.fail("the answer's tokens never reached the record")


def test_a_weight_update_that_changes_the_head_is_reported(server, tiny, bundles, tmp_path):
    post, draft = server[0], Path(bundles("small").manifest["models"]["draft"])
    same = post("/update_weights_from_disk", model_path=str(tiny.target)).json()
    assert same["success"] and "RDK" not in same["message"]  # both tiny models have one head

    changed = shutil.copytree(draft, tmp_path / "changed")
    tensors = load_file(changed / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].roll(1, 0)
    save_file(tensors, changed / "model.safetensors")
    reply = post("/update_weights_from_disk", model_path=str(changed)).json()
    assert reply["success"] and "no longer matches the weights" in reply["message"]
    post("/update_weights_from_disk", model_path=str(tiny.target))
