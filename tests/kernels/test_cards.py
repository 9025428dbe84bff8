"""The kernels compile for cards that we have not run them on, and fit their shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# The most KiB that one block may have, from the CUDA C++ Programming Guide.
SHARED = {80: 163, 86: 99, 89: 99, 120: 99}


@pytest.mark.parametrize("capability", SHARED, ids=lambda capability: f"sm_{capability}")
def test_every_kernel_compiles_and_fits(capability):
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.compiling", str(capability)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    shared = json.loads(result.stdout.splitlines()[-1])
    source = "".join(file.read_text("utf-8") for file in (ROOT / "rdk/kernels").glob("*.py"))
    launched = re.findall(r"(?:^ +|= )(_[a-z]\w+)\[", source, re.MULTILINE)
    assert set(shared) == set(launched)
    assert max(shared.values()) <= 1024 * SHARED[capability], shared
