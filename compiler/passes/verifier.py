"""Checks what each pass promises to the next. It runs with the validation layers, as in the tests."""

import os
from collections.abc import Iterable, Sequence

from vkdelegate.compiler.ir.expressions import Tensor, loads
from vkdelegate.compiler.ir.layout import Storages
from vkdelegate.compiler.ir.loops import SlotContents
from vkdelegate.compiler.ir.positions import bind_axes
from vkdelegate.compiler.ir.primitives import Either, Pointwise, Source
from vkdelegate.compiler.passes.fusion import FusedKernel
from vkdelegate.compiler.passes.inlining import Stage


def _is_enabled() -> bool:
    return os.environ.get("VKDELEGATE_VALIDATE") == "1"


def _check_primitive(tensor: Tensor) -> None:
    assert not isinstance(tensor, Either), "a choice of form is still open"
    for name, operand in tensor.operands.items():
        own_axes = bind_axes(operand.shape, operand.shape)
        assert operand.body.indices <= set(own_axes), f"the {name} of {tensor} uses a foreign position"
        for load in loads(operand.body):
            assert (len(load.index), load.dtype) == (load.tensor.rank, load.tensor.dtype), (
                f"{tensor} misreads {load.tensor}"
            )
    if isinstance(tensor, Pointwise):
        assert (tensor.shape, tensor.dtype) == (tensor.values.shape, tensor.values.body.dtype), tensor


def verify_tensors(order: Sequence[Tensor]) -> None:
    known: set[Tensor] = set()
    for tensor in order if _is_enabled() else ():
        _check_primitive(tensor)
        assert known.issuperset(tensor.inputs), f"{tensor} comes before an input"
        known.add(tensor)


def verify_stages(stages: Iterable[Stage], storages: Storages) -> None:
    for stage in stages if _is_enabled() else ():
        _check_primitive(stage.primitive)
        assert all(tensor in storages for tensor in (stage.tensor, *stage.primitive.inputs)), (
            f"{stage.tensor} is not closed"
        )


def verify_waves(waves: Iterable[Sequence[FusedKernel]], storages: Storages) -> None:
    ready: set[Tensor] = {tensor for tensor in storages if isinstance(tensor, Source | SlotContents)}
    for wave in waves if _is_enabled() else ():
        for kernel in wave:
            assert ready.issuperset(kernel.reads), f"{kernel.root.tensor} runs before what it reads"
        ready.update(write.tensor for kernel in wave for write in kernel.writes)
