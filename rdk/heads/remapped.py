"""A head whose rows are only some of the target's tokens, as EAGLE-3's are."""

from torch import Tensor

from rdk.heads.head import Head, spread
from rdk.output_layer import OutputLayer


class Remapped(Head):
    def __init__(self, inner: Head, output: OutputLayer, token_ids: Tensor) -> None:
        super().__init__(output)
        self.inner, self.vocab_size = inner, output.vocab_size
        self._token_ids = token_ids.to(output.device)
        self.hot = self._token_ids if inner.hot is None else self._token_ids[inner.hot]

    @property
    def bytes_per_step(self) -> int:
        return self.inner.bytes_per_step

    def distribution(self, hidden: Tensor) -> Tensor:
        return spread(self.inner.distribution(hidden), self._token_ids, self.vocab_size)

    def best(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if k > self.inner.vocab_size:
            return super().best(hidden, k)
        probs, rows = self.inner.best(hidden, k)
        return probs, self._token_ids[rows]


def in_target_ids(head: Head, output: OutputLayer) -> Head:
    """`head`, which knows only the rows of `output`, as the drafter's head."""
    if output.token_ids is None or head.takes_any_layer:
        return head
    return Remapped(head, output, output.token_ids)
