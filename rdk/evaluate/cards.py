"""What a device can do, as far as a cycle's time depends on it."""

import itertools
from dataclasses import dataclass, replace

from rdk.arguments import one_of

# Of a data sheet's figures, what a large matmul reached on an H100 and an H200.
_READS, _COMPUTES = 0.87, 0.6
_ALL_REDUCES = 20  # microseconds for a layer's two: a guess, as we have never had two GPUs
HOST = 6200  # microseconds: SGLang's work on the CPU for a chain's cycle, beside an H100
_FOR_WEIGHTS = 0.85  # of the memory
# Each one's data sheet: TB/s, dense 16-bit TFLOP/s, and GiB.
SHEETS = {
    "H100": (3.35, 989, 80),
    "H200": (4.8, 989, 140),
    "B200": (7.7, 2250, 179),
    "A100": (2.04, 312, 80),
    "L40S": (0.864, 362, 45),
    "4090": (1.008, 165, 24),
}


@dataclass(frozen=True)
class Card:
    name: str
    reads: float  # bytes in a microsecond
    computes: float  # operations in a microsecond
    layer: float = 50  # microseconds that a layer's dozen kernels take, however little they read
    host: float = 0  # microseconds in which the engine prepares a cycle, while this runs the last

    @staticmethod
    def named(name: str) -> "Card":
        terabytes, teraflops, _ = SHEETS[one_of(SHEETS, "GPU", name.upper())]
        rates = 1e6 * _READS * terabytes, 1e6 * _COMPUTES * teraflops
        return Card(name.upper(), *rates, host=HOST)

    @staticmethod
    def known_as(device: str) -> "Card | None":
        """By the name that its driver gives it."""
        words = device.upper().replace("-", " ").split()
        is_slower = {"PCIE", "NVL", "40GB", "LAPTOP"} & set(words)  # than its namesake
        return next((Card.named(word) for word in words if word in SHEETS and not is_slower), None)

    def holds(self, weights: float) -> bool:
        """Whether a named card has room for so many bytes of them."""
        return weights <= _FOR_WEIGHTS * 2**30 * SHEETS[self.name][2]

    def needed_for(self, weights: float) -> int:
        """How many such cards hold them: a power of two."""
        return next(1 << n for n in itertools.count() if self.holds(weights / (1 << n)))

    def joined(self, count: int) -> "Card":
        """So many, in tensor parallelism."""
        layer = self.layer + _ALL_REDUCES * (count > 1)
        return replace(self, reads=count * self.reads, computes=count * self.computes, layer=layer)

    def matmul(self, read: float, weights: float, rows: int) -> float:
        """Microseconds to read so many bytes, and to multiply `rows` by so many weights."""
        return max(read / self.reads, 2 * weights * rows / self.computes)
