"""What RDK asks pip for, beside what an installed engine does."""

import tomllib
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement


def ours():
    """Each package's range, with those of the extras."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    lines = sum(project["optional-dependencies"].values(), project["dependencies"])
    return {r.name: r.specifier for r in map(Requirement, lines)}


def assert_pip_would_keep(engine):
    ranges = ours()
    pins = {
        r.name: clause.version
        for r in map(Requirement, requires(engine))
        for clause in r.specifier
        if clause.operator == "==" and r.name in ranges
    }
    assert {"torch", "compressed-tensors"} <= pins.keys()
    pins[engine] = version(engine)
    assert not {name: pin for name, pin in pins.items() if pin not in ranges[name]}
