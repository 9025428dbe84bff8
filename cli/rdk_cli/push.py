"""`rdk push`."""

from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

import rdk
from rdk.serving.engine import LAUNCHERS, launcher_of
from rdk.store.manifest import SOME_DRAFT, SOME_TARGET
from rdk_cli import options as o
from rdk_cli.console import begin, say

_STATISTICS = "Upload the statistics too. They can confirm a guess at the calibration text."
_TRAFFIC = "Upload a bundle of people's requests. Its maps tell which rare words those held."


def command(
    bundle: o.BundleIn,
    repo: Annotated[str, Argument(metavar="REPO", help="OWNER/NAME on the Hugging Face hub.")],
    public: Annotated[bool, Option("--public/--private", help="Who can read the repo.")] = False,
    statistics: Annotated[bool, Option("--statistics", help=_STATISTICS)] = False,
    model: Annotated[str | None, Option(help="The hub's name for a target in a folder.")] = None,
    draft: Annotated[str | None, Option(help="The same for the drafter.")] = None,
    allow_traffic: Annotated[bool, Option("--allow-traffic", help=_TRAFFIC)] = False,
    force: o.Force = False,
) -> None:
    """Upload what serving needs to the hub, with a model card."""
    begin(f"Pushing {bundle} to {repo}")
    pushed = rdk.push(
        bundle,
        repo,
        public=public,
        statistics=statistics,
        model=model,
        draft=draft,
        allow_traffic=allow_traffic,
        force=force,
    )
    size = sum((pushed.path / name).stat().st_size for name in pushed.about.files)
    say(
        f"{repo}: {'public' if public else 'private'}, {size / 1e6:,.1f} MB, "
        f"{'with' if statistics else 'without'} the statistics\n\nServe it wherever the models are:"
    )
    built = rdk.open_bundle(bundle).manifest["models"]
    models = {  # the folders that the repo leaves out, so that the lines run here
        role: built[role] if name in (SOME_TARGET, SOME_DRAFT) else name
        for role, name in pushed.manifest["models"].items()
    }
    here = replace(pushed, manifest=pushed.manifest | {"models": models})
    for engine in reversed(LAUNCHERS):  # in `rdk show`'s order
        say(f"  {launcher_of(engine).serve_line(here)}")
