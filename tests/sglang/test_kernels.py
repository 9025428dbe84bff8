"""RDK's kernels in a process that SGLang has had its way with."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.engine import environment

pytestmark = pytest.mark.sglang

# 0.5.23 puts a plain function in the place of Triton's, and then no kernel can call it.
SCRIPT = """
import runpy, triton
import sglang.srt.utils.common
triton.next_power_of_2 = lambda n: 1 << (n - 1).bit_length()
runpy.run_module("tests.support.compiling", run_name="__main__")
"""


def test_every_kernel_compiles_once_the_engine_is_imported():
    command, root = [sys.executable, "-c", SCRIPT, "89"], Path(__file__).parents[2]
    result = subprocess.run(command, env=environment("cpu"), cwd=root, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert any("bars" in name for name in json.loads(result.stdout.splitlines()[-1]))
