"""Programs written against a release keep working. The file of facts only ever grows."""

from pathlib import Path

from rdk_cli.app import app
from tests.support import surface
from tests.support.commands import run

RELEASED = set((Path(__file__).parent / "fixtures" / "surface.txt").read_text().splitlines())


def test_names_parameters_options_and_json_keys(bundles, tiny):
    facts = {
        *surface.python_facts(),
        *surface.command_facts(app),
        *surface.output_facts(run, bundles("eagle").path, tiny.target, tiny.data),
    }
    assert len(RELEASED) > 500 and not sorted(RELEASED - facts)
