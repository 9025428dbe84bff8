"""What a device can do, as far as a cycle's time depends on it."""

from dataclasses import dataclass

from rdk.arguments import one_of

# Of a data sheet's figures, what a large matmul reached on an H100 and an H200.
_READS, _COMPUTES = 0.87, 0.6
# Each one's data sheet: TB/s, dense 16-bit TFLOP/s, and GB.
SHEETS = {
    "H100": (3.35, 989, 80),
    "H200": (4.8, 989, 141),
    "B200": (7.7, 2250, 180),
    "A100": (2.04, 312, 80),
    "L40S": (0.864, 362, 48),
    "4090": (1.008, 165, 24),
}


@dataclass(frozen=True)
class Card:
    name: str
    reads: float  # bytes in a microsecond
    computes: float  # operations in a microsecond
    layer: float = 50  # microseconds that a layer's dozen kernels take, however little they read

    @staticmethod
    def named(name: str) -> "Card":
        terabytes, teraflops, _ = SHEETS[one_of(SHEETS, "GPU", name.upper())]
        return Card(name.upper(), 1e6 * _READS * terabytes, 1e6 * _COMPUTES * teraflops)

    @staticmethod
    def known_as(device: str) -> "Card | None":
        """By the name that its driver gives it."""
        words = device.upper().replace("-", " ").split()
        is_slower = {"PCIE", "NVL", "40GB", "LAPTOP"} & set(words)  # than its namesake
        return next((Card.named(word) for word in words if word in SHEETS and not is_slower), None)

    def matmul(self, read: float, weights: float, rows: int) -> float:
        """Microseconds to read so many bytes, and to multiply `rows` by so many weights."""
        return max(read / self.reads, 2 * weights * rows / self.computes)
