"""Keeps the CPU's libraries out of the traces that follow the first."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def without_cpu_libraries() -> Iterator[None]:
    """Tracing a convolution asks which library would run it, which depends on whether the batch reaches 16.

    The answer becomes a guard, and lowers the batch's bound. `torch.export` turns the libraries off, but ExecuTorch
    traces again with them on.
    """
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        torch.backends.nnpack.flags(enabled=False),
    ):
        yield
