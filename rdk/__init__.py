"""Reduced draft vocabularies, and draft heads that bring the pruned tokens back.

__init__.pyi lists the public names, which are imported on first use: `rdk --help` must not wait
for torch. The modules beneath them may change.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
