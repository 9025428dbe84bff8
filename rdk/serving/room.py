"""The memory that a head needs to refit itself. `rdk estimate` reads it without torch."""

from rdk.batching import CHUNK

KEPT = 8192  # lessons that a learner holds
ROWS = 128  # states in an audit
_BUFFERS = 128 << 20  # the tap, the requests' tokens, and the workspaces of the GPU's libraries


def room_for(rows: int, dim: int) -> tuple[int, int]:
    """The most bytes that such a head holds on its device, and that a refit takes beside them."""
    sketch = rows * (dim // 8 + 32) + 4 * dim**2
    lessons = 2 * KEPT * dim
    square, chunk = 8 * dim**2, 4 * min(CHUNK, rows) * dim  # float64 and float32 matrices
    refit = max(13 * square, 7 * chunk + 4 * square) + 3 * sketch + 4 * lessons + 10 * ROWS * rows
    return 2 * sketch + 2 * lessons + _BUFFERS, refit
