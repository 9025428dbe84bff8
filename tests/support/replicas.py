"""One job with two replicas of two ranks, of which only the second has traffic.

`python -m tests.support.replicas FOLDER` leaves each rank's status there.
"""

import json
import sys
from datetime import timedelta
from pathlib import Path

from torch import distributed, multiprocessing

from rdk.ranks import Ranks
from rdk.serving import audit, learner
from rdk.serving.engine import Options
from tests.support.mock_engine import InProcess, MockEngine
from tests.support.records import small_head, states


def work(rank, folder):
    store, patience = distributed.FileStore(str(folder / "store"), 4), timedelta(seconds=120)
    distributed.init_process_group("gloo", None, patience, 4, rank, store)
    learner.HostProcess, replica = InProcess, [2, 3] if rank > 1 else [0, 1]
    engine = MockEngine(Options("auto"), small_head(), ranks=replica)
    if rank == 3:
        audit.Audit.logits = lambda _: 1 / 0
    gathered = None
    if rank > 1:
        engine.serve(states(768))
        engine.rest()
        gathered = Ranks.among(replica).gather(rank)
    distributed.barrier()
    (folder / f"{rank}.json").write_text(json.dumps(engine.status() | {"gathered": gathered}))
    distributed.destroy_process_group()


if __name__ == "__main__":
    multiprocessing.start_processes(work, (Path(sys.argv[1]),), 4, start_method="fork")
