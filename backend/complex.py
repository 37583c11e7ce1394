"""Rewrites complex arithmetic, such as a rotary embedding's, as arithmetic on real and imaginary parts.

Either every complex tensor of a program is rewritten, or none is.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from executorch.backends.transforms.utils import create_constant_placeholder, delete_constant_placeholder
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from vkdelegate.backend.editing import Inserter
from vkdelegate.backend.translator import aten_overload

_aten = torch.ops.aten


class _Parts(NamedTuple):
    real: Any
    imag: Any


def _is_complex(node: object) -> bool:
    example = node.meta.get("val") if isinstance(node, fx.Node) else None
    return isinstance(example, torch.Tensor) and example.is_complex()


class _Rewriter(Inserter):
    """Each rule takes the node's arguments, with parts in place of complex tensors."""

    def split(self, pairs: fx.Node) -> _Parts:
        return _Parts(*(self.call(_aten.select.int, pairs, -1, part) for part in (0, 1)))

    def join(self, z: _Parts) -> fx.Node:
        return self.call(_aten.stack.default, list(z), -1)

    def broadcast(self, real: fx.Node, imag: fx.Node) -> _Parts:
        both = self.call(_aten.broadcast_tensors.default, [real, imag])
        return _Parts(self.item(both, 0), self.item(both, 1))

    def polar(self, length: fx.Node, angle: fx.Node) -> _Parts:
        return _Parts(*(self._times(self.call(wave.default, angle), length) for wave in (_aten.cos, _aten.sin)))

    def conjugate(self, z: _Parts) -> _Parts:
        return _Parts(z.real, self.call(_aten.neg.default, z.imag))

    def multiply(self, a: Any, b: Any) -> _Parts:
        a, b = (a, b) if isinstance(a, _Parts) else (b, a)
        if not isinstance(b, _Parts | complex):
            return _Parts(self._times(a.real, b), self._times(a.imag, b))
        return _Parts(
            self.call(_aten.sub.Tensor, self._times(a.real, b.real), self._times(a.imag, b.imag)),
            self.call(_aten.add.Tensor, self._times(a.real, b.imag), self._times(a.imag, b.real)),
        )

    def each_part(self, *args: Any, **kwargs: Any) -> _Parts:
        def part(number: int) -> fx.Node:
            def pick(x: Any) -> Any:
                return x[number] if isinstance(x, _Parts) else list(map(pick, x)) if isinstance(x, list) else x

            return self.call(self.user.target, *map(pick, args), **kwargs)

        return _Parts(part(0), part(1))

    def _times(self, a: fx.Node, b: Any) -> fx.Node:
        return self.call(_aten.mul.Tensor, a, b)


_VIEWS = "view _unsafe_view squeeze unsqueeze expand permute transpose t slice select repeat flip"
# These do the same to both parts, given that their first operand is the only one with values.
_LINEAR = {getattr(_aten, name) for name in f"{_VIEWS} index index_select gather clone neg sum mean".split()}
_COMBINING = (_aten.add, _aten.sub, _aten.cat, _aten.stack)
_RULES: dict[Any, Callable[..., Any]] = {
    _aten.view_as_complex: _Rewriter.split,
    _aten.view_as_real: _Rewriter.join,
    _aten.complex: _Rewriter.broadcast,
    _aten.polar: _Rewriter.polar,
    _aten.mul: _Rewriter.multiply,
    _aten.abs: lambda insert, z: insert.call(_aten.hypot.default, *z),
    _aten.angle: lambda insert, z: insert.call(_aten.atan2.default, z.imag, z.real),
    _aten.sym_size: lambda insert, z, axis: insert.call(_aten.sym_size.int, z.real, axis),
    _aten._assert_tensor_metadata: lambda *_, **__: None,
    **dict.fromkeys((_aten._conj, _aten.conj_physical), _Rewriter.conjugate),
    **dict.fromkeys((_aten._to_copy, _aten.alias, _aten.detach), lambda _, z, *__, **___: z),
    **dict.fromkeys((*_LINEAR, *_COMBINING), _Rewriter.each_part),
}


def _rule(node: fx.Node) -> Callable[..., Any] | None:
    overload = aten_overload(node)
    packet = overload and overload.overloadpacket
    dtypes = {x.meta["val"].dtype for x in (node, *node.all_input_nodes) if _is_complex(x)}
    if packet in _COMBINING:
        operands: Any = node.args[0] if isinstance(node.args[0], list) else node.args
        is_mixed = not all(map(_is_complex, operands)) or isinstance(node.kwargs.get("alpha"), complex)
    elif packet in (*_LINEAR, _aten._to_copy):
        is_cast = packet in _LINEAR and node.kwargs.get("dtype") is not None
        is_mixed = is_cast or not (_is_complex(node) and _is_complex(node.args[0]))
    else:
        is_mixed = False
    return None if is_mixed or len(dtypes) > 1 else _RULES.get(packet)


def _store_parts(program: ExportedProgram, name: str, constant: torch.Tensor) -> _Parts:
    def store(suffix: str, part: torch.Tensor) -> Any:
        return create_constant_placeholder(program, program.graph, name + suffix, InputKind.PARAMETER, part.clone())

    values = constant.detach().resolve_conj()
    with program.graph.inserting_before(next(iter(program.graph.nodes))):
        return _Parts(store("_real", values.real), store("_imag", values.imag))


def split_complex(original: ExportedProgram) -> ExportedProgram:
    if not any(map(_is_complex, original.graph.nodes)):
        return original
    program: ExportedProgram = original.run_decompositions({})  # so that nothing is changed through a view
    graph, specs = program.graph, {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    involved = [node for node in graph.nodes if any(map(_is_complex, (node, *node.all_input_nodes)))]
    constants = [node for node in involved if node.name in specs and specs[node.name].kind != InputKind.USER_INPUT]
    rules = {node: _rule(node) for node in involved if node not in constants}
    if not all(rules.values()):
        return original

    program._state_dict, program._constants = dict(program.state_dict), dict(program.constants)  # shared until now
    tensors: dict[Any, Any] = {**program.state_dict, **program.constants}
    stored = {node: _store_parts(program, node.name, tensors[specs[node.name].target]) for node in constants}
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        for node, rule in rules.items():
            assert rule is not None
            result = rule(_Rewriter(node), *fx.node.map_arg(node.args, lambda x: stored.get(x, x)), **node.kwargs)
            if isinstance(result, _Parts):
                stored[node] = result
            elif result is not None:
                node.replace_all_uses_with(result)
    for node in reversed(rules):
        graph.erase_node(node)
    for node in constants:
        delete_constant_placeholder(program, node)
    program.graph_module.recompile()
    return program
