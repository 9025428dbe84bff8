import tomllib
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.sglang
ROOT = Path(__file__).parents[2]


def test_our_ranges_admit_sglangs_pins():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours = {r.name: r.specifier for r in map(Requirement, project["dependencies"])}
    pins = {
        r.name: clause.version
        for r in map(Requirement, requires("sglang"))
        for clause in r.specifier
        if clause.operator == "==" and r.name in ours
    }
    assert {"torch", "transformers"} <= pins.keys()
    assert all(version in ours[name] for name, version in pins.items())
