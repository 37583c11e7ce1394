"""Takes complex tensors out of a program: each becomes its real and its imaginary part.

Either every complex tensor of a program is rewritten, or none is. An input or output is viewed as pairs of reals.
"""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from executorch.backends.transforms.utils import delete_constant_placeholder
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

from vkdelegate.backend.complex_formulas import FORMULAS
from vkdelegate.backend.editing import Inserter, add_constant
from vkdelegate.backend.translator import aten_overload, operator_name

_log = logging.getLogger("vkdelegate")
_aten = torch.ops.aten
_ROUNDS = 3  # of decomposing what has no rule, which may give more such operators


class _Parts(NamedTuple):
    real: Any
    imag: Any


def _is_complex(node: object) -> bool:
    example = node.meta.get("val") if isinstance(node, fx.Node) else None
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in tree_leaves(example))


def _involved(graph: fx.Graph) -> list[fx.Node]:
    """A transform may be complex only inside."""

    def is_involved(node: fx.Node) -> bool:
        is_transform = operator_name(node).startswith(("aten.fft_", "aten.stft", "aten.angle", "aten._neg_view"))
        return is_transform or any(map(_is_complex, (node, *node.all_input_nodes)))

    return list(filter(is_involved, graph.nodes))


class _Rewriter(Inserter):
    """Each rule takes the node's arguments, with parts in place of complex tensors."""

    def split(self, pairs: fx.Node) -> _Parts:
        return _Parts(*(self.call(_aten.select.int, pairs, -1, part) for part in (0, 1)))

    def join(self, z: _Parts) -> fx.Node:
        return self.call(_aten.stack.default, list(z), -1)

    def broadcast(self, real: fx.Node, imag: fx.Node) -> _Parts:
        shapes = (tuple(part.meta["val"].shape) for part in (real, imag))
        if statically_known_true(sym_eq(*shapes)):  # torch 2.11 cannot broadcast a size from data
            return _Parts(real, imag)
        both = self.call(_aten.broadcast_tensors.default, [real, imag])
        return _Parts(self.item(both, 0), self.item(both, 1))

    def conjugate(self, z: _Parts) -> _Parts:
        return _Parts(z.real, self.call(_aten.neg.default, z.imag))

    def reshape(self, z: _Parts, shape: Any) -> _Parts:
        """A part need not lie in memory as the whole did."""
        return _Parts(*(self.call(_aten.reshape.default, part, shape) for part in z))

    def each_part(self, *args: Any, **kwargs: Any) -> _Parts:
        def part(number: int) -> fx.Node:
            def pick(x: Any) -> Any:
                return x[number] if isinstance(x, _Parts) else list(map(pick, x)) if isinstance(x, list) else x

            return self.call(self.user.target, *map(pick, args), **kwargs)

        return _Parts(part(0), part(1))


_MOVING = "squeeze unsqueeze expand permute transpose t slice select repeat flip roll unfold diagonal"
_GATHERING = "index index_select gather index_put slice_scatter select_scatter reflection_pad1d"
# These do the same to both parts, given that every operand with values is complex.
_LINEAR = {getattr(_aten, name) for name in f"{_MOVING} {_GATHERING} clone neg sum mean cumsum".split()}
_RULES: dict[Any, Callable[..., Any]] = {
    _aten.view_as_complex: _Rewriter.split,
    _aten.view_as_real: _Rewriter.join,
    _aten.complex: _Rewriter.broadcast,
    _aten.sym_size: lambda insert, z, axis: insert.call(_aten.sym_size.int, z.real, axis),
    _aten._neg_view: lambda insert, x: insert.call(_aten.neg.default, x),
    _aten._assert_tensor_metadata: lambda *_, **__: None,
    **dict.fromkeys((_aten.view, _aten._unsafe_view), _Rewriter.reshape),
    **dict.fromkeys((_aten._conj, _aten.conj_physical, _aten._conj_physical), _Rewriter.conjugate),
    **dict.fromkeys((_aten.alias, _aten.detach, _aten.lift_fresh_copy), lambda _, z: z),
    **dict.fromkeys(_LINEAR, _Rewriter.each_part),
}


def _rule(node: fx.Node) -> Callable[..., Any] | None:
    overload = aten_overload(node)
    packet = overload and overload.overloadpacket
    examples = [source.meta.get("val") for source in node.all_input_nodes]
    has_real_values = any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in examples)
    is_cast = node.kwargs.get("dtype") is not None or overload is _aten.view.dtype
    return None if is_cast or (packet in _LINEAR and has_real_values) else _RULES.get(packet)


def _with_formulas(program: ExportedProgram) -> ExportedProgram:
    """It also becomes functional, so that nothing is changed through a view."""
    defaults = torch.export.default_decompositions()
    for number in range(_ROUNDS):
        lacking = {node.target for node in _involved(program.graph) if not _rule(node)}
        known = [target for target in lacking if target in FORMULAS or target in defaults]
        if known or not number:
            program = program.run_decompositions({op: defaults[op] for op in known if op in defaults} | FORMULAS)
    return program


def _store_parts(program: ExportedProgram, name: str, constant: torch.Tensor) -> _Parts:
    values = constant.detach().resolve_conj()
    return _Parts(*(add_constant(program, f"{name}_{part}", getattr(values, part).clone()) for part in _Parts._fields))


def split_complex(original: ExportedProgram) -> ExportedProgram:
    if not _involved(original.graph):
        return original
    program = _with_formulas(original)
    graph, specs = program.graph, {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    involved = _involved(graph)
    given = [node for node in involved if node.op == "placeholder"]
    constants = [node for node in given if specs[node.name].kind != InputKind.USER_INPUT]
    rules = {node: _rule(node) for node in involved if node.op == "call_function"}
    is_state = (specs[node.name].target in program.graph_signature.buffers_to_mutate.values() for node in constants)
    if lacking := sorted({operator_name(node) for node, rule in rules.items() if not rule}):
        _log.warning("Complex tensors stay on the CPU, because the GPU lacks these for them: %s", ", ".join(lacking))
    if lacking or any(is_state):
        return original

    program._constants = dict(program.constants)  # shared until now
    tensors: dict[Any, Any] = {**program.state_dict, **program.constants}
    stored = {node: _store_parts(program, node.name, tensors[specs[node.name].target]) for node in constants}
    for node in (node for node in given if node not in constants and node.users):
        first = _Rewriter(next(x for x in graph.nodes if x.op != "placeholder"))
        stored[node] = first.split(first.call(_aten.view_as_real.default, node))
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        for node, rule in rules.items():
            assert rule is not None
            result = rule(_Rewriter(node), *fx.node.map_arg(node.args, lambda x: stored.get(x, x)), **node.kwargs)
            if isinstance(result, _Parts):
                stored[node] = result
            elif result is not None:
                node.replace_all_uses_with(result)
        output = graph.output_node()
        for node in (node for node in output.all_input_nodes if node in stored and node.op != "placeholder"):
            last = _Rewriter(output)
            output.replace_input_with(node, last.call(_aten.view_as_complex.default, last.join(stored[node])))
    for node in reversed(rules):
        graph.erase_node(node)
    for node in constants:
        if not node.users:
            delete_constant_placeholder(program, node)
    program.graph_module.recompile()
    return program
