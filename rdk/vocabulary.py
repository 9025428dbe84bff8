"""What a token map must know about a model's vocabulary. Needs no weights."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Vocabulary:
    size: int  # the model's V: the length of every per-token file
    tokens: int  # the ids from here to `size` are padding
    stop_ids: list[int]
    byte_ids: list[int]
    fingerprint: str
    added_ids: list[int] = field(default_factory=list)  # that the model writes, such as <think>

    def kept_ids(self, keep_bytes: bool = True) -> set[int]:
        return {*self.stop_ids, *self.added_ids, *(self.byte_ids if keep_bytes else ())}
