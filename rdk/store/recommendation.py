"""Which setting to serve. It depends on the device, so this machine keeps it, not the bundle."""

import hashlib
import warnings
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from rdk import __version__
from rdk.errors import RdkWarning
from rdk.files import save_bytes
from rdk.store.bundle import Bundle
from rdk.store.cache import RECOMMENDATIONS, cache_root, private_folder


@dataclass(frozen=True)
class Recommendation:
    setting: str  # a row's label: "full" if nothing clearly beats the drafter's own head
    speedup: float  # over that head
    speedup_interval: tuple[float, float]
    device: str
    batch: int
    commands: dict[str, list[str]]  # for each engine, the lines to run in order
    flags: dict[str, str] = field(default_factory=dict)  # for a server line that has no head yet
    tree: str = ""
    evidence: str = ""  # the text on which the heads drafted
    slower: list[str] = field(default_factory=list)  # than the full head, beyond doubt
    promising: str | None = None  # if none is recommended: the fastest, whose gain is in doubt
    rough: bool = False  # whether the sample was too small to rely on

    def __str__(self) -> str:
        low, high = self.speedup_interval
        interval = "" if self.rough else f" [{low:.2f}, {high:.2f}]"
        gain = f"{self.speedup:.2f}×{interval} the full head's speed"
        choice = f"{self.setting}, at an estimated {gain}"
        if self.setting == "full":
            choice = "keep the full head, with no map, as no setting would clearly pay"
        said = f"Recommended for {self.device} at batch {self.batch}: {choice}. "
        said += f"That is for drafts of {self.tree}, from {self.evidence}"
        said += ", too small a sample to rely on." if self.rough else "."
        if self.promising:
            said += f" More text or steadier timing may show that this pays: {self.promising}."
        if self.slower:
            more = f"; and {len(self.slower) - 3} more" if len(self.slower) > 3 else ""
            said += f" Serving would be slower with: {'; '.join(self.slower[:3])}{more}."
        return said


def remember(recommendation: Recommendation, bundle: Bundle) -> None:
    try:
        file = private_folder(RECOMMENDATIONS) / _name(bundle)
        save_bytes(msgspec.json.encode(recommendation), file, private=True)
    except (OSError, UnicodeError) as error:
        warnings.warn(f"cannot keep the recommendation: {error}", RdkWarning, stacklevel=2)


def recall(bundle: Bundle) -> Recommendation | None:
    with suppress(OSError, msgspec.DecodeError):
        content = (cache_root() / RECOMMENDATIONS / _name(bundle)).read_bytes()
        return msgspec.json.decode(content, type=Recommendation)
    return None


def _name(bundle: Bundle) -> str:
    """By its place too, as the commands name that."""
    key = __version__, bundle.digest, bundle.reference
    return f"{hashlib.sha256(ascii(key).encode()).hexdigest()}.json"
