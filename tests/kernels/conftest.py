import numpy as np
import pytest
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


@pytest.fixture(autouse=True)
def interpreter_multiplies_bfloat16(monkeypatch):
    """Triton's interpreter keeps bfloat16 as uint16, and its `dot` would multiply those bits."""
    dot = InterpreterBuilder.create_dot

    def widen(operand):
        if operand.dtype != tl.bfloat16:
            return operand
        return TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    monkeypatch.setattr(
        InterpreterBuilder, "create_dot", lambda self, a, b, *c: dot(self, widen(a), widen(b), *c)
    )
