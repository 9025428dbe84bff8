"""Taking RDK's series from the worker, which has a process of its own, to vLLM's `/metrics`.

With several API servers, vLLM has every process write its series to a folder. With one it has no
such folder, so we make one for the worker alone, and vLLM's own series stay as they are.
"""

import atexit
import os
import shutil
import tempfile

_THEIRS, _OURS = "PROMETHEUS_MULTIPROC_DIR", "RDK_METRICS_DIR"


def collect() -> None:
    """In the server, before it starts its workers."""
    from prometheus_client import REGISTRY, multiprocess

    if not (folder := os.environ.get(_THEIRS)):
        folder = tempfile.mkdtemp(prefix="rdk-metrics-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        multiprocess.MultiProcessCollector(REGISTRY, folder)
    os.environ[_OURS] = folder


def publish() -> bool:
    """In a worker. Returns whether the series that it makes from now on get served."""
    from prometheus_client import values

    if not os.path.isdir(folder := os.environ.get(_OURS, "")):
        return False
    os.environ[_THEIRS] = folder
    values.ValueClass = values.get_value_class()  # it was chosen as the library was imported
    return True
