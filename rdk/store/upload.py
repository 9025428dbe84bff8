"""Writing a bundle to the hub: what of it goes there, and one commit that puts it there."""

import dataclasses
import json
import re
import warnings
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo
from msgspec.structs import replace

from rdk.errors import RdkError, RdkWarning
from rdk.files import file_digest
from rdk.store.bundle import FILES, STATISTICS, Bundle
from rdk.store.hub import asking_hub
from rdk.store.manifest import (
    MANIFEST,
    SOME_DRAFT,
    SOME_TARGET,
    Manifest,
    Models,
    json_bytes,
    read_json,
)
from rdk.store.overwrite import BLANK_SEAL, is_sealed, refusal, sealed

CARD, WITHHELD = "README.md", "withheld"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
CardOf = Callable[[Bundle], str]


def shareable(about: Manifest, statistics: bool) -> Manifest:
    """With no path of this machine. Without the statistics, it quotes no token of their text."""
    data = replace(about.data, sources=[WITHHELD] * len(about.data.sources))
    about = replace(about, seal=BLANK_SEAL, models=_without_folders(about.models), data=data)
    if statistics:
        return about
    files = {name: digest for name, digest in about.files.items() if name != STATISTICS}
    reach = about.reach and dataclasses.replace(about.reach, commonest=[])
    return replace(about, files=files, reach=reach)


def _without_folders(models: Models) -> Models:
    target = models.target if _HUB_NAME.fullmatch(models.target) else SOME_TARGET
    draft = models.draft
    if draft and not _HUB_NAME.fullmatch(draft):
        draft = target if draft == models.target else SOME_DRAFT
    return Models(target, draft, models.algorithm)


def upload(bundle: Bundle, card_of: CardOf, public: bool, force: bool) -> None:
    """The manifest as `bundle` holds it, the files that it lists and a card, and nothing else."""
    api, repo = HfApi(), str(bundle.repo)
    card = sealed(f"{card_of(bundle)}\n<!-- {BLANK_SEAL} -->\n".encode())
    contents = {MANIFEST: json_bytes(bundle.manifest), CARD: card}
    files = {name: str(bundle.file(name)) for name in bundle.about.files} | contents
    with asking_hub(f"cannot push to {repo}"):
        api.create_repo(repo, private=not public, exist_ok=True)
        _check_readers(info := api.model_info(repo, files_metadata=True), repo, public)
        there = _Commit(api, repo, info)
        old = there.manifest()
        if not force:
            there.check_replaceable(old, files, card_of)
        stale = sorted(FILES.intersection(old.files if old else (), there.names).difference(files))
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


def _check_readers(info: ModelInfo, repo: str, public: bool) -> None:
    """Refuses a repo that was there before, and is not what the user takes it for."""
    if not info.private and not public:
        raise RdkError(f"{repo} is public: give --public to push there all the same")
    if info.private and public:
        raise RdkError(
            f"{repo} is private, and its whole history would become public: change that in its "
            "settings on the hub, or leave out --public"
        )


@dataclasses.dataclass(frozen=True)
class _Commit:
    """What a repo holds before a push."""

    api: HfApi
    repo: str
    info: ModelInfo

    @property
    def names(self) -> set[str]:
        return {file.rfilename for file in self.info.siblings or ()}

    def manifest(self) -> Manifest | None:
        try:
            return read_json(self._fetch(MANIFEST), Manifest) if MANIFEST in self.names else None
        except RdkError:
            return None

    def check_replaceable(
        self, old: Manifest | None, new: Collection[str], card_of: CardOf
    ) -> None:
        """The rule of `store.overwrite`, for all that the push replaces or deletes."""
        if old is None and self.names - {".gitattributes", CARD}:
            raise refusal(self.repo, "it holds files, and is not a bundle")
        for name in sorted(self.names & {*new, *FILES.intersection(old.files if old else ())}):
            if not self._is_ours(name, old, card_of):
                raise refusal(f"{name} in {self.repo}")

    def _is_ours(self, name: str, old: Manifest | None, card_of: CardOf) -> bool:
        if name not in (MANIFEST, CARD):
            return old is not None and old.files.get(name) == self._digest(name)
        content = self._fetch(name).read_bytes()
        if old is None or old.seal:
            return not content or is_sealed(content)
        if name == MANIFEST:  # 0.1 sealed neither, but its card follows from its manifest
            return True
        manifest = json.loads(self._fetch(MANIFEST).read_bytes())
        manifest["models"] = msgspec.to_builtins(_without_folders(old.models))
        return content == card_of(Bundle(Path(), manifest, self.repo)).encode()

    def _digest(self, name: str) -> str:
        """The hub knows it for large files."""
        lfs = next(file.lfs for file in self.info.siblings or () if file.rfilename == name)
        return lfs.sha256 if lfs else file_digest(self._fetch(name))

    def _fetch(self, name: str) -> Path:
        return Path(self.api.hf_hub_download(self.repo, name, revision=self.info.sha))
