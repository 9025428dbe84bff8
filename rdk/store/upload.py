"""Writing a bundle to the hub: what of it goes there, and one commit that puts it there."""

import dataclasses
import warnings

import msgspec
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo
from msgspec.structs import replace

from rdk.errors import RdkError, RdkWarning
from rdk.store.bundle import FILES, STATISTICS, Bundle
from rdk.store.hub import asking_hub
from rdk.store.manifest import MANIFEST, Manifest

CARD, WITHHELD = "README.md", "withheld"


def without_statistics(about: Manifest) -> Manifest:
    """Nor does it name the text that they are of."""
    files = {name: digest for name, digest in about.files.items() if name != STATISTICS}
    sources = [WITHHELD] * len(about.data.sources)
    reach = about.reach and dataclasses.replace(about.reach, commonest=[])
    return replace(about, files=files, reach=reach, data=replace(about.data, sources=sources))


def upload(bundle: Bundle, card: str, public: bool) -> None:
    """The manifest as `bundle` holds it and the files that it lists, and nothing else."""
    api, repo = HfApi(), str(bundle.repo)
    manifest = msgspec.json.format(msgspec.json.encode(bundle.manifest))
    contents = {MANIFEST: manifest, CARD: card.encode()}
    files = {name: str(bundle.file(name)) for name in bundle.about.files} | contents
    with asking_hub(f"cannot push to {repo}"):
        api.create_repo(repo, private=not public, exist_ok=True)
        there = _files_in(info := api.model_info(repo), repo, public)
        stale = sorted(there & FILES - files.keys())
        api.create_commit(
            repo,
            [
                *(CommitOperationAdd(name, content) for name, content in files.items()),
                *map(CommitOperationDelete, stale),
            ],
            commit_message=f"RDK bundle {bundle.digest[:12]}",
            parent_commit=info.sha,  # so that the checks still hold
        )
    if STATISTICS in stale:
        message = f"{repo} has no statistics now, but its history still holds the earlier ones"
        warnings.warn(message, RdkWarning, stacklevel=3)


def _files_in(info: ModelInfo, repo: str, public: bool) -> set[str]:
    """Refuses a repo that was there before, and is not what the user takes it for."""
    if not info.private and not public:
        raise RdkError(f"{repo} is public: give --public to push there all the same")
    if info.private and public:
        raise RdkError(
            f"{repo} is private, and its whole history would become public: change that in its "
            "settings on the hub, or leave out --public"
        )
    there = {file.rfilename for file in info.siblings or ()}
    if there - {".gitattributes", CARD} and not (MANIFEST in there and there & FILES - {MANIFEST}):
        raise RdkError(f"will not overwrite {repo}: it holds files, and is not a bundle")
    return there
