"""`rdk push`: share a bundle on the Hugging Face hub."""

import os
import re
import warnings

import msgspec
from msgspec.structs import replace

from rdk.errors import RdkError, RdkWarning
from rdk.files import StrPath
from rdk.serving.model_card import model_card
from rdk.store.bundle import STATISTICS, Bundle, open_bundle
from rdk.store.manifest import Models
from rdk.store.upload import upload, without_statistics


def push(
    bundle: StrPath,
    repo: str,
    *,
    public: bool = False,
    statistics: bool = False,
    model: str | None = None,
    draft: str | None = None,
) -> Bundle:
    """Upload what serving needs to OWNER/NAME, with a model card. Returns the bundle as pushed.

    The `statistics` can confirm a guess at the calibration text. `model` and `draft` are the hub's
    names for models that the bundle knows as folders.
    """
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo, re.ASCII):
        raise RdkError(f"a repo is named OWNER/NAME, not {repo!r}")
    opened = open_bundle(bundle)
    if statistics:
        opened.file(STATISTICS)
    about = opened.about if statistics else without_statistics(opened.about)
    about = replace(about, models=_renamed(about.models, model, draft))
    pushed = Bundle(opened.path, msgspec.to_builtins(about), repo)
    upload(pushed, model_card(pushed), public)
    for flag, name in (("--model", about.models.target), ("--draft", about.models.draft)):
        if name and os.path.isabs(name):
            message = f"the manifest names the folder {name}: {flag} gives its name on the hub"
            warnings.warn(message, RdkWarning, stacklevel=2)
    return pushed


def _renamed(models: Models, target: str | None, draft: str | None) -> Models:
    if draft and models.draft is None:
        raise RdkError("the bundle was built with no drafter: leave out --draft")
    within_target = models.draft == models.target  # as an MTP layer is
    draft = draft or (target if within_target else None) or models.draft
    return Models(target or models.target, draft, models.algorithm)
