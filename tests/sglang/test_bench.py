import json
import shutil
import signal
import subprocess
from importlib.metadata import version

import psutil
import pytest

import rdk
from rdk.serving.ablation import entrants_for_auto
from rdk.sglang import launcher
from rdk.sglang.launcher import current_spelling
from rdk.sglang.support import WITH_MTP
from rdk.store.bundle import MAPS
from tests.support.commands import RDK, run, run_apart
from tests.support.engine import CHAIN, DEFAULTS, as_flags, environment, speculating
from tests.support.engine_source import source_of
from tests.support.server import serving

pytestmark = pytest.mark.sglang

CPU = as_flags(DEFAULTS["cpu"])


def test_the_published_line_runs_offline(bundles, tmp_path):
    bundle = bundles("eagle")
    models, results = bundle.manifest["models"], tmp_path / "results.jsonl"
    printed = run_apart(
        *("bench", "--model-path", models["target"], "--num-prompts", 10),
        *("--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", models["draft"]),
        *(
            "--speculative-num-steps",
            5,
            "--speculative-eagle-topk",
            8,
            "--speculative-num-draft-tokens",
            64,
        ),
        *("--mem-fraction", 0.7, "--cuda-graph-max-bs", 2, "--disable-cuda-graph", *CPU),
        *(
            "--speculative-rdk-head",
            bundle.path,
            "--sharegpt-output-len",
            24,
            "--result-filename",
            results,
        ),
        env=environment("cpu"),
    )
    assert "using RDK's built-in, model-written prompts" in printed.stderr
    assert "RDK drafts with the boosted head" in printed.stderr
    result = json.loads(results.read_text())
    assert (result["successful_requests"], result["total_output_tokens"]) == (10, 240)
    assert result["accept_length"] == 230 / sum(result["accept_histogram"].values()) > 2
    assert (
        f"{result['accept_length']:.2f}" in printed.stdout
        and result["environment"]["sglang"] in printed.stdout
    )


def test_ablation_keeps_the_other_runs_when_one_fails(bundles, tiny, tmp_path, engine_environment):
    folder = shutil.copytree(bundles("eagle").path, tmp_path / "bundle")
    (folder / MAPS["var"]).write_bytes(b"PK\x03\x04 cut short")
    workload = [
        "--dataset-path",
        tiny.data,
        "--num-prompts",
        6,
        "--sharegpt-output-len",
        24,
        "--skip-warmup",
    ]
    report, log = tmp_path / "report.html", tmp_path / "engine.log"
    words = ["--rows", "pruned:var,prior,sketch,plain", "--repeats", 1, "--engine-log", log]
    printed = run(
        "bench", "--ablate", folder, *CPU, *workload, *words, "--json", "--report", report, code=1
    )
    rows = {(row["head"], row["map"]): row for row in json.loads(printed.stdout)["results"]}
    assert [key for key, row in rows.items() if row["error"]] == [
        ("pruned", "var"),
        ("prior", "var"),
    ]
    assert "truncated" in rows["prior", "var"]["error"]
    assert rows["full", None]["retention"] == 100
    assert rows["sketch", None]["retention"] > 90 > rows["prior", "freq"]["retention"]
    assert "accept_length" not in rows["plain", None]
    assert all(
        row["identical"] == 6 and row["token_ms"] for row in rows.values() if not row["error"]
    )
    assert "Load weight end" in log.read_text() and "Load weight end" not in printed.stderr
    assert "pruned, var 1,024 failed" in report.read_text()


@pytest.mark.matrix
def test_auto_is_ablated_with_a_servers_flags_and_its_line_serves(
    bundles, tiny, tmp_path, engine_environment
):
    flags = as_flags(speculating(bundles("eagle"), CHAIN))
    workload = rdk.Workload(dataset_path=str(tiny.data), num_prompts=2, sharegpt_output_len=12)
    rows = rdk.ablate("auto", [*flags, *CPU], workload, repeats=1).results
    assert [(row.head, row.identical) for row in rows] == [("full", 2), ("auto", 2), ("plain", 2)]
    line = entrants_for_auto(["auto"], 1)[1].line(launcher, None, flags)
    with serving(line, tmp_path) as server:
        assert "RDK drafts with" in server.log and server.answer([5, 6, 7], 12)[1] > 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_the_engine_ends_with_the_command(bundles, tiny, number):
    flags = as_flags(DEFAULTS["cpu"] | speculating(bundles("eagle"), CHAIN))
    command = [*RDK, "bench", *flags, "--dataset-path", tiny.data]
    with subprocess.Popen(
        command, env=environment("cpu"), stderr=subprocess.PIPE, text=True
    ) as rdk:
        assert any("Load weight end" in line for line in rdk.stderr)
        engine = psutil.Process(rdk.pid).children(recursive=True)
        rdk.send_signal(number)
        assert "Traceback" not in rdk.stderr.read()
    assert len(engine) >= 3 and rdk.returncode == (143 if number == signal.SIGTERM else -9)
    left = psutil.wait_procs(engine, 20)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_an_unknown_server_flag_is_named(tiny, engine_environment):
    with pytest.raises(rdk.RdkError, match="unrecognized arguments: --no-such-flag"):
        rdk.bench(
            ["--model-path", str(tiny.target), "--no-such-flag"],
            rdk.Workload(dataset_path=str(tiny.data), num_prompts=1),
        )


def test_old_spellings():
    old = ["--mem-fraction=0.7", "--cuda-graph-max-bs", "2", "--mem-fraction-static", "1"]
    assert current_spelling(old) == [
        "--mem-fraction-static",
        "0.7",
        "--cuda-graph-max-bs-decode",
        "2",
        *old[3:],
    ]


@pytest.mark.skipif(version("sglang") != "1.0.1", reason="the list is of this version")
def test_estimate_lists_only_mtp_models_that_sglang_knows():
    source = source_of("sglang", "srt/configs/model_config.py")
    drafts = source.partition("def _config_draft_model")[2].partition("\n    def ")[0]
    assert not [name for name in WITH_MTP if name not in drafts]
