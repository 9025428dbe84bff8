"""A head whose rows are only some of the target's tokens, as EAGLE-3's are."""

from torch import Tensor

from rdk.heads.base import Head, spread


class Remapped(Head):
    def __init__(self, inner: Head, token_ids: Tensor, vocab_size: int) -> None:
        super().__init__(inner.weight)
        self.inner = inner
        self.vocab_size = vocab_size
        self._token_ids = token_ids.to(inner.weight.device)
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
