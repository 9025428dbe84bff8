"""`rdk build --engine vllm`, `vllm serve` by the line that it prints, and `rdk bench`."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
import requests

import rdk
from rdk.serving.ablation import entrants_for_auto
from rdk.store.record import has_traffic, read_record
from rdk.vllm import launcher
from rdk.vllm.support import WITH_MTP
from tests.support import tiny as models
from tests.support.commands import run
from tests.support.decoding import PROMPTS
from tests.support.engine_source import source_of
from tests.support.vllm import MACHINE, as_flags, speculating

pytestmark = pytest.mark.xdist_group("commands")


@pytest.fixture(scope="module")
def built(tiny):
    """For an MTP layer, which only an engine can run."""
    target, out = models.make_mtp_model(tiny.root / "mtp"), tiny.root / "mtp-bundle"
    flags = shlex.join(as_flags(MACHINE | dict(max_num_seqs=32)))
    words = ["--engine", "vllm", "--tokens", 600, "--out", out, "--server-args", flags]
    return run("build", target, *words).stdout, rdk.open_bundle(out)


@contextmanager
def serving(line, log):
    """The line word for word, and then the flags that this machine needs."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = shlex.join(as_flags(MACHINE | dict(host="127.0.0.1", port=port)))
    with log.open("w") as file, requests.Session() as session:
        command, session.trust_env = ["bash", "-c", f"exec {line} {flags}"], False
        child = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
        try:
            deadline = time.time() + 600
            while "Application startup complete" not in log.read_text():
                assert child.poll() is None and time.time() < deadline, log.read_text()[-6000:]
                time.sleep(0.5)
            yield session, f"http://127.0.0.1:{port}"
            child.terminate()
            child.wait(120)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def served(session, url, count):
    """The answers to some prompts, and then each series of /metrics by its name."""
    body = dict(prompt=PROMPTS[:2], temperature=0, max_tokens=count, return_token_ids=True)
    choices = session.post(f"{url}/v1/completions", json=body, timeout=300).json()["choices"]
    session.post(f"{url}/v1/completions", json=body | {"max_tokens": 1}, timeout=300)
    text = session.get(f"{url}/metrics", timeout=60).text
    series = {name: float(x) for name, x in re.findall(r"^([\w:]+)(?:{.*})? (\S+)$", text, re.M)}
    return [choice["token_ids"] for choice in choices], series


def test_the_line_that_build_prints_serves_the_head_and_its_metrics(built, tmp_path):
    printed, bundle = built
    assert bundle.about.settings.engine == "vllm" and bundle.about.models.algorithm == "NEXTN"
    (line,) = [line for line in printed.splitlines() if "vllm serve" in line]
    with serving(line, log := tmp_path / "log") as server:
        answers, series = served(*server, 72)
    after = models.successors(bundle.about.models.target)
    assert answers == [models.following(after, after[ids[-1]], 72) for ids in PROMPTS[:2]]
    assert f"RDK drafts with the {bundle.about.best_head} head" in log.read_text()
    theirs = series["vllm:spec_decode_num_accepted_tokens_total"]
    assert series["rdk_accepted_drafts_total"] == pytest.approx(theirs, abs=6) and theirs > 60
    assert series["rdk_head_info"] == 1 and series["rdk_audited_states_total"]
    assert series["rdk_audit_agreement"] > 0.5 and series["process_cpu_seconds_total"]


@pytest.mark.matrix
def test_the_line_that_push_prints_fetches_a_private_bundle(built, hub, tmp_path):
    printed = run("push", built[1].path, "acme/heads").stdout
    (line,) = [line for line in printed.splitlines() if "vllm serve" in line]
    with serving(line, tmp_path / "log") as server:
        assert served(*server, 24)[1]["rdk_accepted_drafts_total"] > 10
    assert any(verb == "GET" and "sketch" in path for verb, path in hub.requests)


@pytest.mark.matrix
def test_several_api_servers_serve_the_metrics_and_a_lull_saves_the_record(built, tmp_path):
    target, entry = built[1].about.models.target, {"head": "auto", "record": str(tmp_path / "rec")}
    flags = dict(speculative_config={"method": "mtp", "num_speculative_tokens": 2})
    flags |= dict(additional_config={"rdk": entry}, api_server_count=2)
    with serving(
        shlex.join(["vllm", "serve", target, *as_flags(flags)]), tmp_path / "log"
    ) as server:
        series, deadline = served(*server, 24)[1], time.time() + 120
        while not has_traffic(tmp_path / "rec"):
            assert time.time() < deadline
            time.sleep(0.5)
    assert series["rdk_accepted_drafts_total"] > 10
    assert read_record(tmp_path / "rec").calibration.whole.counts.sum() == 2 * (24 + 1)


def bench(*words, code=0):
    workload = dict(dataset_name="random", num_prompts=2, random_input_len=8, random_output_len=24)
    flags = as_flags(MACHINE | workload | dict(random_range_ratio=1, skip_warmup=True))
    return run("bench", "--engine", "vllm", *flags, *words, code=code)


def test_bench(built):
    bundle, drafter = built[1], '{"method": "mtp", "num_speculative_tokens": 1}'
    words = ["--model", bundle.about.models.target, "-sc", drafter, "--spec-tokens", 2]
    result = bench(*words, "--speculative-rdk-head", bundle.path, "--json")
    figures = json.loads(result.stdout)
    assert "RDK drafts with" in result.stderr and "vllm" in figures["environment"]
    assert figures["total_output_tokens"] == 48 and figures["accept_length"] > 1.8
    assert list(figures["accept_histogram"]) == ["1", "2", "3"] and figures["token_ms"]


@pytest.mark.matrix
def test_bench_runs_each_of_a_bundles_heads(bundles):
    printed = bench("--ablate", bundles("eagle3").path, "--repeats", 1, "--json")
    rows = json.loads(printed.stdout)["results"]
    assert [row["head"] for row in rows] == ["full", "sketch", "boosted", "plain"]
    assert ["accept_length" in row for row in rows] == [True, True, True, False]
    assert all(row["identical"] == 2 and row["token_ms"] for row in rows)


@pytest.mark.matrix
def test_bench_ablates_auto_with_a_servers_flags_and_its_line_serves(bundles, tmp_path):
    flags = as_flags(speculating(bundles("eagle").about.models) | dict(tool_call_parser="hermes"))
    printed = bench("--ablate", "auto", *flags, "--repeats", 1, "--json")
    rows = json.loads(printed.stdout)["results"]
    assert [(row["head"], row["error"]) for row in rows] == [
        (head, None) for head in ("full", "auto", "plain")
    ]
    line = entrants_for_auto(["auto"], 1)[1].line(launcher, None, flags)
    with serving(line, tmp_path / "log") as server:
        assert served(*server, 24)[1]["rdk_head_info"] == 1


@pytest.mark.matrix
def test_bench_gives_the_cause_of_a_failure_in_another_process(bundles, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    pair = bundles("eagle").about.models
    words = ["--model", pair.target, "--spec-method", "eagle", "--spec-model", pair.draft]
    result = bench(
        *words, "--spec-tokens", 2, "--speculative-rdk-head", bundles("small").path, code=1
    )
    assert "was built for another drafter" in result.stderr.splitlines()[-1]


def test_estimate_lists_only_mtp_models_that_vllm_knows():
    drafts = source_of("vllm", "config/speculative.py").partition("def hf_config_override")[2]
    assert not [name for name in WITH_MTP if f'"{name}' not in drafts]
