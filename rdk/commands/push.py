"""`rdk push`: share a bundle on the Hugging Face hub."""

import re
import warnings

import msgspec
from msgspec.structs import replace

from rdk.errors import RdkError, RdkWarning
from rdk.files import StrPath
from rdk.serving.model_card import model_card
from rdk.store.bundle import STATISTICS, Bundle, open_bundle
from rdk.store.manifest import SOME_DRAFT, SOME_TARGET, Models
from rdk.store.upload import shareable, upload


def push(
    bundle: StrPath,
    repo: str,
    *,
    public: bool = False,
    statistics: bool = False,
    model: str | None = None,
    draft: str | None = None,
    allow_traffic: bool = False,
    force: bool = False,
) -> Bundle:
    """Upload what serving needs to OWNER/NAME, with a model card. Returns the bundle as pushed.

    The `statistics` can confirm a guess at the calibration text. `model` and `draft` are the hub's
    names for models that the bundle knows as folders. A bundle of people's requests needs
    `allow_traffic`. `force` replaces files in the repo that are not as RDK wrote them.
    """
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo, re.ASCII):
        raise RdkError(f"a repo is named OWNER/NAME, not {repo!r}")
    opened = open_bundle(bundle)
    if opened.about.traffic and not allow_traffic:
        raise RdkError(
            f"{opened.repo or opened.path} may come from people's requests, and its maps tell "
            "which rare words those held: to upload it all the same, give --allow-traffic "
            "(allow_traffic=True in Python)"
        )
    if statistics:
        opened.file(STATISTICS)
    models = _renamed(opened.about.models, model, draft)
    about = shareable(replace(opened.about, models=models), statistics)
    pushed = Bundle(opened.path, msgspec.to_builtins(about), repo)
    upload(pushed, model_card, public, force)
    for flag, name in (("--model", SOME_TARGET), ("--draft", SOME_DRAFT)):
        if name in (about.models.target, about.models.draft):
            message = f"the repo says {name} in place of a folder: {flag} gives its name on the hub"
            warnings.warn(message, RdkWarning, stacklevel=2)
    return pushed


def _renamed(models: Models, target: str | None, draft: str | None) -> Models:
    if draft and models.draft is None:
        raise RdkError("the bundle was built with no drafter: leave out --draft")
    within_target = models.draft == models.target  # as an MTP layer is
    draft = draft or (target if within_target else None) or models.draft
    return Models(target or models.target, draft, models.algorithm)
