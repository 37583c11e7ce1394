"""The surroundings of the traces that follow the first."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import torch
from torch._export import utils as export_utils


@contextmanager
def retracing() -> Iterator[None]:
    """Tracing a convolution asks which CPU library would run it, which depends on whether the batch reaches 16.

    The answer becomes a guard, and lowers the batch's bound. `torch.export` turns the libraries off, but ExecuTorch
    traces again with them on. Each trace also looks for new operators dozens of times, where one look will do.
    """
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        torch.backends.nnpack.flags(enabled=False),
        patch.object(export_utils, "_materialize_cpp_cia_ops", cache(export_utils._materialize_cpp_cia_ops)),
    ):
        yield
