"""The process that `engine.run_engine` starts."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    import sglang

    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text())
    engine = sglang.Engine(**job["engine"])
    outputs = engine.generate(input_ids=job["prompts"], sampling_params=job["sampling"])
    answers = [
        {"tokens": output["output_ids"], "cycles": output["meta_info"].get("spec_verify_ct")}
        for output in outputs
    ]
    (folder / "answers.json").write_text(json.dumps(answers))
    engine.shutdown()
