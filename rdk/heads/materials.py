"""What a head may be made from."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from rdk.bundle import MAPS, Bundle, statistics_of, vocabulary_of
from rdk.errors import RdkError
from rdk.maps.checks import load_map
from rdk.maps.probs import probabilities
from rdk.stats.covariance import Covariances, token_covariances


@dataclass(frozen=True)
class Materials:
    """What was not given is read from the bundle when a head asks for it."""

    weight: Tensor  # [V, d]
    source: Bundle | None = None
    token_map: Tensor | None = None
    probs: Tensor | None = None

    @property
    def bundle(self) -> Bundle:
        if self.source is None:
            raise RdkError("this head needs a bundle")
        return self.source

    @property
    def hot(self) -> Tensor:
        """int64 [K]: the token map."""
        if self.token_map is not None:
            return self.token_map
        return load_map(self.bundle.file(MAPS["blend"]), len(self.weight))

    @property
    def weaker(self) -> Tensor:
        """float32 [V]: the weaker drafter's probabilities."""
        if self.probs is not None:
            return self.probs
        return probabilities(statistics_of(self.bundle), vocabulary_of(self.bundle))

    @property
    def affinities(self) -> tuple[Covariances, float]:
        """The covariances between the target's probabilities, and their softmax's temperature."""
        settings = self.bundle.manifest["affinity"]
        if settings is None:
            raise RdkError(
                f"{self.bundle.path} has no affinities: they need `rdk build`'s target pass"
            )
        tops = statistics_of(self.bundle).tops
        content = (tops[name].numpy().tobytes() for name in ("ids", "probs"))
        return _covariances(*content, len(tops), len(self.weight)), settings["temperature"]


@functools.lru_cache(maxsize=1)  # a sweep asks once for each size
def _covariances(ids: bytes, probs: bytes, rows: int, vocab_size: int) -> Covariances:
    return token_covariances(
        torch.frombuffer(bytearray(ids), dtype=torch.int32).view(rows, -1),
        torch.frombuffer(bytearray(probs), dtype=torch.float32).view(rows, -1),
        vocab_size,
    )
