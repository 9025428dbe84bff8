"""What a head may be made from, and making it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

from torch import Tensor

from rdk.errors import RdkError
from rdk.heads.boosted.numbers import Additions, Numbers
from rdk.heads.head import BuiltIn, Head
from rdk.heads.remapped import in_target_ids
from rdk.heads.sketch.fit import FittedSketch
from rdk.heads.sketch.restored_layer import RestoredLayer
from rdk.maps.checks import load_map, load_probs
from rdk.maps.probs import probabilities
from rdk.output_layer import OutputLayer
from rdk.quantised import Quantised
from rdk.stats.covariance import Covariances, token_covariances
from rdk.stats.statistics import Statistics
from rdk.store.bundle import MAPS, PROBS, Bundle
from rdk.store.contents import restored_of, sketch_of, statistics_of
from rdk.store.sketch_file import StoredSketch


class Shelf:
    """A bundle's contents, each read when first wanted. A sweep makes many heads from one."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle

    @cached_property
    def statistics(self) -> Statistics:
        return statistics_of(self.bundle)

    @cached_property
    def sketch(self) -> StoredSketch:
        return sketch_of(self.bundle)

    @cached_property
    def restored(self) -> StoredSketch | None:
        return restored_of(self.bundle)

    @cached_property
    def covariances(self) -> Covariances:
        tops = self.statistics.tops
        return token_covariances(tops["ids"], tops["probs"], len(self.statistics.counts))


@dataclass(frozen=True)
class Materials:
    """What was not given is read from the bundle when a head asks for it."""

    weight: Tensor  # [V, d]
    source: Bundle | None = None
    token_map: Tensor | None = None
    probs: Tensor | None = None
    _output: OutputLayer | None = field(default=None, kw_only=True)
    _shelf: Shelf | None = field(default=None, kw_only=True)
    _sampled: bool = field(default=False, kw_only=True)

    @property
    def output(self) -> OutputLayer:
        """The weight, with all else that is known of it."""
        return OutputLayer.of(self.weight) if self._output is None else self._output

    @property
    def bundle(self) -> Bundle:
        if self.source is None:
            raise RdkError("this head needs a bundle")
        return self.source

    @property
    def hot(self) -> Tensor:
        """int64 [K]: the token map."""
        given, size = self.token_map, len(self.weight)
        return load_map(self.bundle.file(MAPS["blend"]), size) if given is None else given

    @property
    def weaker(self) -> Tensor:
        """float32 [V]: the weaker drafter's probabilities."""
        if self.probs is not None:
            return self.probs
        if not self.bundle.has_statistics and PROBS in self.bundle.about.files:
            return load_probs(self.bundle.file(PROBS), self.bundle.about.vocabulary.size)
        return probabilities(self._stored.statistics, self.bundle.about.vocabulary)

    @property
    def affinities(self) -> tuple[Covariances, float]:
        """The covariances between the target's probabilities, and their softmax's temperature."""
        if (settings := self.bundle.about.affinity) is None:
            raise RdkError(f"{self.bundle.path} has no affinities: `rdk build MODEL` makes them")
        return self._stored.covariances, settings.temperature

    @property
    def sketch(self) -> FittedSketch:
        """It refuses any weights but those that it was fitted to."""
        stored = self._stored.sketch
        stored.fingerprint.check(self.output, f"the sketch in {self.bundle.path}")
        return stored.fitted.of_rank(self.output)

    def boost(self, additions: Additions | None) -> tuple[OutputLayer, FittedSketch, Numbers]:
        """With these additions, or else with those that paid."""
        path, output, sketch = self.bundle.path, self.output, self.sketch
        if (boost := self.bundle.about.boost) is None:
            raise RdkError(f"{path} has no boosted head: run `rdk build` again")
        additions = boost.kept if additions is None else additions
        if (variant := boost.variants.get(additions)) is None:
            raise RdkError(f"{path} has no restored rows: only a head that lacks tokens gets them")
        numbers = variant.sampled if self._sampled else variant.greedy
        if "restored" not in additions:
            return output, sketch, numbers
        if (stored := self._stored.restored) is None or stored.bridge is None:
            raise RdkError(f"{path} is damaged: its restored rows are missing")
        if output.target is None:
            raise RdkError(
                "restored rows need the weights of the target's head: give them, or choose the "
                "context head"
            )
        stored.fingerprint.check(output.target, f"the restored rows in {path}")
        layer = RestoredLayer.joining(output, output.target, stored.bridge, numbers.offset)
        return layer, stored.fitted.of_rank(layer), numbers

    @cached_property
    def _stored(self) -> Shelf:
        return self._shelf or Shelf(self.bundle)


def make_head(
    kind: type[Head],
    output: OutputLayer,
    shelf: Shelf | None,
    token_map: Tensor | None = None,
    probs: Tensor | None = None,
    *,
    sampled: bool = False,
) -> Head:
    """A head that gives the target's ids, for a target that is `sampled` from or greedy."""
    if output.token_ids is not None and (kind.uses_map or token_map is not None):
        raise RdkError(
            "a token map cannot go on this EAGLE-3 head: its rows were trained for the tokens of "
            "its own d2t. Use a head that takes no map"
        )
    if isinstance(output.weight, Quantised) and not issubclass(kind, BuiltIn):
        raise RdkError("a head of your own is given a plain tensor, and this head is quantised")
    output = output if kind.takes_any_layer else output.whole()
    bundle = shelf.bundle if shelf else None
    known: dict[str, Any] = dict(_output=output, _shelf=shelf, _sampled=sampled)
    head = kind.make(Materials(cast(Tensor, output.weight), bundle, token_map, probs, **known))
    head.shaping = output.transform  # a user's head may have been made from the bare weight
    return in_target_ids(head, output)
