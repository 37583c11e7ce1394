"""What `export()` puts in the place of functions that would stop it."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from executorch.exir import tensor as tensor_specs
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from vkdelegate.backend import recurrent, selection, spectra
from vkdelegate.backend.data_sizes import largest


@contextmanager
def tracing_stand_ins() -> Iterator[None]:
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The tensor attributes? .*_flat_weights")  # of every recurrent layer
        for kind in recurrent.KINDS:
            stack.enter_context(patch.object(torch._VF, kind, partial(recurrent.call_recurrent, kind)))
        stack.enter_context(patch.object(torch._VF, "_pack_padded_sequence", recurrent.refuse_packing))
        stack.enter_context(patch.object(torch._VF, "stft", spectra.stft))
        stack.enter_context(patch.object(torch, "istft", spectra.istft))
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            # Their code, since a model may hold the functions under names of its own.
            for theirs, own in ((boxes.nms, selection.plain_nms), (boxes.batched_nms, selection.batched_nms)):
                stack.callback(setattr, theirs, "__code__", theirs.__code__)
                theirs.__code__ = own.__code__
        yield


@contextmanager
def writing_stand_ins() -> Iterator[None]:
    """ExecuTorch sorts a tensor's strides, which it cannot where they depend on data. Their bounds sort alike."""

    def bounded(stride: Any) -> Any:
        return (free_unbacked_symbols(stride) and largest(stride)) or stride

    sort = tensor_specs.dim_order_from_stride
    with patch.object(tensor_specs, "dim_order_from_stride", lambda strides: sort(list(map(bounded, strides)))):
        yield
