import numpy as np
import pytest
import torch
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


@pytest.fixture(autouse=True)
def cpu_multiplies_into_float32(monkeypatch):
    """Only on a GPU does `torch.mm` take an `out_dtype`."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch, "mm", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype))
