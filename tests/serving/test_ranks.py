"""The ranks that share a drafter act alike, and wait for no others."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import rdk
from rdk.output_layer import OutputLayer
from rdk.serving.chosen_head import pinned
from rdk.serving.engine import Options
from tests.support.mock_engine import MockEngine
from tests.support.mock_hub import Repo

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"


def test_a_replica_refits_alone_and_a_part_stops_on_all_of_its_ranks(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "tests.support.replicas", tmp_path],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        cwd=ROOT,
        check=True,
        timeout=300,
    )
    idle, _, first, second = (json.loads((tmp_path / f"{n}.json").read_text()) for n in range(4))
    assert first == second and first["gathered"] == [2, 3]
    assert first["refits"]["taken"] + first["refits"]["worse"] and not first["refits"]["failed"]
    assert first["stopped"] == {"audit": "ZeroDivisionError: division by zero"}
    assert not idle["stopped"] and not any(idle["refits"].values())


@pytest.fixture
def push(hub, tmp_path, monkeypatch):
    """Makes a format's fixture the `main` of me/heads."""
    monkeypatch.chdir(tmp_path)
    hub.repos["me/heads"] = repo = Repo(private=False)

    def commit(name):
        folder = FIXTURES / name / "bundle"
        repo.commits.append({file.name: file.read_bytes() for file in folder.iterdir()})

    return commit


@pytest.mark.parametrize("name", ["me/heads", "me/heads@main"])
def test_all_ranks_get_the_first_ranks_commit_though_main_moves(push, name):
    push("format-1")
    shared = []

    def on(rank):
        ranks = SimpleNamespace(rank=rank, size=2, gather=lambda own: shared.append(own) or shared)
        return pinned(Options(name), ranks).bundle

    first = on(0)
    push("format-2")
    assert on(1) == first
    assert [rdk.open_bundle(own).about.format for own in (first, name)] == [1, 2]


def test_a_lone_rank_too_asks_for_main_once(push, hub):
    """It would else take the head's name from one commit, and its files from another."""
    push("format-1")
    weight = (torch.arange(300 * 32).square() % 1009 / 1009 - 0.5).view(300, 32)
    models = rdk.open_bundle(FIXTURES / "format-1" / "bundle").about.models
    engine = MockEngine(Options("me/heads"), OutputLayer.of(weight), models=models)
    assert (engine.status()["head"], engine.status()["bundle"]) == ("sketch", "me/heads")
    assert sum(verb == "HEAD" and "/main/" in path for verb, path in hub.requests) == 1
