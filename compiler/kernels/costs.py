"""What a kernel costs at the least, and where in the model it comes from."""

from collections.abc import Mapping

from vkdelegate.compiler.ir.layout import Storages
from vkdelegate.compiler.ir.primitives import (
    Attention,
    Depthwise,
    Matmul,
    Matvec,
    Pointwise,
    Scatter,
    Tensor,
    topological_order,
)
from vkdelegate.compiler.ir.scalar import Op, loads, walk
from vkdelegate.compiler.passes.fusion import Kernel
from vkdelegate.serialization.dtypes import BITS
from vkdelegate.serialization.graph import Node
from vkdelegate.serialization.symbolic import product, upper


def _elements(kernel: Kernel) -> int:
    root = kernel.root.tensor
    return upper(product(root.fields[0].shape) if isinstance(root, Scatter) else root.numel)


def flops(kernel: Kernel) -> int:
    """A multiply-add counts as two, and any other operation on an element as one."""
    root, fields, results = kernel.root.tensor, kernel.root.fields, _elements(kernel)
    epilogue = sum(isinstance(node, Op) for node in walk(*(write.value for write in kernel.writes)))
    if isinstance(root, Matmul | Matvec):
        core = 2 * results * upper(fields[0].shape[2]) * len(kernel.stages)
    elif isinstance(root, Attention):
        core = 2 * upper(product(fields[0].shape[:3]) * fields[1].shape[2] * (fields[1].shape[3] + fields[2].shape[3]))
    elif isinstance(root, Depthwise):
        core = 2 * results * upper(product(fields[1].shape[:2]))
    else:
        core = 0 if isinstance(root, Pointwise | Scatter) else sum(upper(product(item.shape)) for item in fields)
    return core + epilogue * results


def traffic(kernel: Kernel, storages: Storages) -> int:
    """Bytes, if each element that is used moved just once."""
    visits = [(item.body, upper(product(item.shape))) for item in kernel.operands]
    visits += [(write.value, _elements(kernel)) for write in kernel.writes]
    touched: dict[Tensor, int] = dict.fromkeys((write.tensor for write in kernel.writes), _elements(kernel))
    for body, count in visits:
        for load in loads(body):
            touched[load.tensor] = min(touched.get(load.tensor, 0) + count, upper(load.tensor.numel))
    return sum(count * BITS[storages[tensor].dtype] // 8 for tensor, count in touched.items())


def source_nodes(kernel: Kernel, origins: Mapping[Tensor, Node], storages: Storages) -> list[Node]:
    """The nodes that were fused into the kernel, inputs first."""
    own = {stage.tensor for stage in kernel.members}
    fused = topological_order(
        (write.tensor for write in kernel.writes), skip=lambda tensor: tensor in storages and tensor not in own
    )
    return list({id(origins[tensor]): origins[tensor] for tensor in fused if tensor in origins}.values())
