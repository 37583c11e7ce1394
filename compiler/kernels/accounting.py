"""What a kernel costs at the least, and where in the model it comes from."""

from collections.abc import Mapping

from vkdelegate.compiler.ir.expressions import Op, Tensor, loads, walk
from vkdelegate.compiler.ir.layout import Storages
from vkdelegate.compiler.ir.primitives import Attention, Depthwise, Matmul, Pointwise, Scatter, topological_order
from vkdelegate.compiler.passes.fusion import FusedKernel
from vkdelegate.serialization.dtypes import BITS
from vkdelegate.serialization.graph import Node
from vkdelegate.serialization.symbolic import product, upper


def _elements(kernel: FusedKernel) -> int:
    return upper(product(kernel.root.walked))


def flops(kernel: FusedKernel) -> int:
    """A multiply-add counts as two, and any other operation on an element as one."""
    results = _elements(kernel)
    epilogue = sum(isinstance(node, Op) for node in walk(*(write.value for write in kernel.writes)))
    match kernel.primitive:
        case Matmul(depth=depth):
            core = 2 * results * upper(depth) * len(kernel.stages)
        case Attention(queries=queries, keys=keys, values=values):
            core = 2 * upper(product(queries.shape[:3]) * keys.shape[2] * (keys.shape[3] + values.shape[3]))
        case Depthwise(weights=weights):
            core = 2 * results * upper(product(weights.shape[:2]))
        case Pointwise() | Scatter():
            core = 0
        case other:
            core = sum(upper(product(operand.shape)) for operand in other.operands.values())
    return core + epilogue * results


def traffic(kernel: FusedKernel, storages: Storages) -> int:
    """Bytes, if each element that is used moved just once."""
    visits = [(item.body, upper(product(item.shape))) for item in kernel.operands]
    visits += [(write.value, _elements(kernel)) for write in kernel.writes]
    touched: dict[Tensor, int] = dict.fromkeys((write.tensor for write in kernel.writes), _elements(kernel))
    for body, count in visits:
        for load in loads(body):
            touched[load.tensor] = min(touched.get(load.tensor, 0) + count, upper(load.tensor.numel))
    return sum(count * BITS[storages[tensor].dtype] // 8 for tensor, count in touched.items())


def source_nodes(kernel: FusedKernel, origins: Mapping[Tensor, Node], storages: Storages) -> list[Node]:
    """The nodes that were fused into the kernel, inputs first."""
    own = {stage.tensor for stage in kernel.members}
    fused = topological_order(
        (write.tensor for write in kernel.writes), skip=lambda tensor: tensor in storages and tensor not in own
    )
    return list({id(origins[tensor]): origins[tensor] for tensor in fused if tensor in origins}.values())
