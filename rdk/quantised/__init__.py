"""A head's weight in 8 or 4 bits, and the layouts in which checkpoints store one."""

from rdk.quantised.layouts import stored_weight
from rdk.quantised.rows import Quantised, Weight

__all__ = ["Quantised", "Weight", "stored_weight"]
