"""Reading from the Hugging Face hub. Its client is imported late: most bundles are folders."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rdk.errors import RdkError, first_line
from rdk.files import StrPath
from rdk.store.manifest import MANIFEST, Manifest, read_json

_REPO = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*(?P<revision>@.+)?", re.ASCII)


def is_repo(name: StrPath) -> bool:
    """OWNER/NAME or OWNER/NAME@REVISION. A slip in a folder's name must not fetch a stranger's
    bundle, so beside a folder called OWNER only the second form counts."""
    repo = _REPO.fullmatch(name := os.fspath(name))
    return repo is not None and not os.path.lexists(name if repo["revision"] else repo["owner"])


def located(name: StrPath) -> Path:
    """The path itself, or the folder in the hub's cache that holds this repo's bundle."""
    if not is_repo(name):
        return Path(name)
    from huggingface_hub import hf_hub_download

    repo, _, revision = os.fspath(name).partition("@")
    with asking_hub(f"{name} is no folder, and no bundle on the hub"):
        folder = Path(hf_hub_download(repo, MANIFEST, revision=revision or None)).parent
        for file in read_json(folder / MANIFEST, Manifest).files:
            hf_hub_download(repo, file, revision=folder.name)  # of the manifest's own commit
    return folder


@contextmanager
def asking_hub(failure: str) -> Iterator[None]:
    try:
        yield
    except RdkError:
        raise
    except Exception as error:  # the client's errors share no base, and differ between versions
        raise RdkError(f"{failure}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    from huggingface_hub import errors

    causes = {
        errors.GatedRepoError: "it is gated, so ask for access on its page",
        errors.RepositoryNotFoundError: "it does not exist, or needs `hf auth login`",
        errors.RevisionNotFoundError: "it has no such revision",
        errors.RemoteEntryNotFoundError: f"it lacks {MANIFEST}, or a file that is listed there",
        errors.LocalEntryNotFoundError: "it does not exist in the cache, and the hub gave no copy",
    }
    if cause := next((text for kind, text in causes.items() if isinstance(error, kind)), None):
        return cause
    said = getattr(error, "server_message", None) or first_line(error)
    refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
    return said + " (`hf auth login` needs a token that may write there)" * refused
