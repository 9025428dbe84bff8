"""The device memory that a head needs to refit itself. `rdk estimate` reads it without torch."""

from rdk.heads.sketch.setting import Setting, full_rank, shapes

KEPT = 8192  # lessons that a learner holds, on the host
SAMPLED = 1024  # states that the tap holds
AUDITED = 64  # states in an audit
_HISTORY = 64 << 20  # for the tokens of a thousand requests


def room_for(rows: int, dim: int) -> tuple[int, int]:
    """The bytes that such a head holds, and those that an audit takes beside them."""
    sketch = Setting(full_rank(dim), *max(shapes(rows))).bytes(rows, dim) + 16 * rows
    tap = 2 * SAMPLED * dim
    return sketch + 2 * tap + _HISTORY, 11 * AUDITED * rows
