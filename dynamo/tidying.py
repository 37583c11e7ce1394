"""Makes a graph from AOTAutograd like one from `torch.export`, which is what the translator knows."""

from collections.abc import Mapping
from functools import lru_cache

import sympy
import torch
from torch import fx

from vkdelegate.backend.editing import Inserter
from vkdelegate.backend.modules import as_names
from vkdelegate.dynamo.bounds import symbol_inputs
from vkdelegate.runtime.execution.arguments import REMEMBERED_SHAPES

_aten = torch.ops.aten
_MEASURES = (_aten.sym_size.int, _aten.sym_numel.default, _aten.sym_stride.int, _aten.sym_storage_offset.default)
_ARITHMETIC = (_aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor, _aten.div.Tensor)


def is_float(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.SymFloat)


def tidy(graph: fx.Graph) -> None:
    symbols = symbol_inputs(graph)
    for node in list(graph.nodes):
        _name_modules(node)
        if node.target is _aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node.target in _MEASURES and isinstance(node.meta["val"], torch.SymInt):
            _compute_from_symbols(node, symbols)
        elif node.target is torch.ops.prims.convert_element_type.default:
            node.target, node.args, node.kwargs = _aten._to_copy.default, node.args[:1], {"dtype": node.args[1]}
        elif node.target in _ARITHMETIC and is_float(node.args[1]) and node.meta["val"].dtype == torch.float32:
            # A float that is made from sizes, as in `x / math.sqrt(n)`, reaches the GPU as a tensor of rank 0.
            node.update_arg(1, Inserter(node).call(_aten.scalar_tensor.default, node.args[1], dtype=torch.float32))


def _compute_from_symbols(node: fx.Node, inputs: Mapping[sympy.Symbol, fx.Node]) -> None:
    """To ask a tensor for its size would bring it back from the GPU."""
    expression = node.meta["val"].node.expr
    symbols = list(expression.free_symbols)

    @lru_cache(REMEMBERED_SHAPES)
    def size(*values: int) -> int:
        return int(expression.xreplace(dict(zip(symbols, map(sympy.Integer, values)))))

    if all(symbol in inputs for symbol in symbols):
        node.target, node.args = size, tuple(inputs[symbol] for symbol in symbols)


def _name_modules(node: fx.Node) -> None:
    """Dynamo's paths start with a variable, as in `L['self'].encoder.0`, and its classes are no names."""
    stack = node.meta.get("nn_module_stack") or {}
    node.meta["nn_module_stack"] = {
        key: (path.partition(".")[2], *as_names([kind])) for key, (path, kind) in stack.items()
    }
