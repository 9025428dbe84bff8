"""A bundle's models, where they are on this machine."""

import os
from dataclasses import replace

from rdk.drafters.kinds import kind_named
from rdk.drafters.pair import recognise
from rdk.errors import RdkError
from rdk.files import StrPath, model_reference
from rdk.models.checkpoint import Checkpoint
from rdk.models.marks import marks_of
from rdk.store.bundle import Bundle
from rdk.store.manifest import SOME_DRAFT, SOME_TARGET, differ


def with_models(bundle: Bundle, model: StrPath | None, draft: StrPath | None) -> Bundle:
    """As if it named these. One that was built with no drafter takes any."""
    built, models = bundle.about.models, dict(bundle.manifest["models"])
    if draft is None and built.draft == built.target:  # it moves with the target
        draft = model
    for field, flag, given in (("target", "--model", model), ("draft", "--draft", draft)):
        if given is not None:
            models[field] = model_reference(given)
        elif (name := models.get(field) or "") in (SOME_TARGET, SOME_DRAFT):
            raise RdkError(
                f"{bundle.repo or bundle.path} was pushed with no name for its {field}: say where "
                f"that model is with {flag}"
            )
        elif os.path.isabs(name) and not os.path.isdir(name):
            raise RdkError(
                f"{bundle.path} was built with {name}, which is not a folder on this machine: "
                f"say where that model is with {flag}"
            )
    if draft is not None and kind_named(built.algorithm).where:  # else only an engine can tell
        models["algorithm"] = kind = recognise(Checkpoint(models["draft"]))[0]
        other_kind = built.algorithm not in (None, kind)
        if other_kind or differ(bundle.about.draft_marks, marks_of(models["draft"])):
            raise RdkError(
                f"{bundle.path} was built for another drafter, {built.draft} ({built.algorithm}): "
                f"run `rdk build` for {draft}"
            )
    return replace(bundle, manifest=bundle.manifest | {"models": models})
