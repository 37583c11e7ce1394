"""Turns what a trace assumed about its sizes, and what the model checks about them, into a graph's conditions."""

import math
import operator
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.printers import PythonPrinter

from vkdelegate.backend.editing import Inserter
from vkdelegate.backend.examples import user_placeholders
from vkdelegate.backend.sizes import Sizes
from vkdelegate.backend.translator import is_size_check, only_asserts, user_name
from vkdelegate.serialization.conditions import Condition
from vkdelegate.serialization.errors import ExportError, UnsupportedError
from vkdelegate.serialization.symbolic import Atom, Dim, Minimum, Symbol, atoms, lower, maximum, minimum, terms

_MOST_SIZES_TRIED = 1 << 22


def _symbolic_sizes(node: fx.Node) -> Iterator[tuple[torch.SymInt, str]]:
    example = node.meta.get("val")
    if isinstance(example, torch.SymInt):
        yield example, user_name(node)
    for axis, size in enumerate(example.shape if isinstance(example, torch.Tensor) else ()):
        if isinstance(size, torch.SymInt):
            yield size, f"{node.name}.shape[{axis}]"


def symbols_told_by(inputs: Iterable[fx.Node]) -> dict[sympy.Symbol, str]:
    """The symbols whose values follow from one size of these nodes, each as a user would write it."""
    found: dict[sympy.Symbol, str] = {}
    sizes = [(size.node.expr, name) for node in inputs for size, name in _symbolic_sizes(node)]
    for size, name in sorted(sizes, key=lambda pair: not pair[0].is_Symbol):
        offset, term = size.as_coeff_Add()
        factor, symbol = term.as_coeff_Mul()
        if symbol.is_Symbol:
            shifted = f"({name} - {offset})" if offset else name
            found.setdefault(symbol, shifted if factor == 1 else f"({shifted} // {factor})")
    return found


def _environment(graph: fx.Graph) -> Any:
    return next((size.node.shape_env for node in graph.nodes for size, _ in _symbolic_sizes(node)), None)


def _margin(condition: Any, sizes: Sizes, environment: Any) -> Dim:
    """An integer that is at least 0 exactly where the condition holds."""
    if isinstance(condition, sympy.And | sympy.Or):
        margins = (_margin(part, sizes, environment) for part in condition.args)
        return reduce(minimum if isinstance(condition, sympy.And) else maximum, margins)
    if isinstance(condition, sympy.Not):
        return -1 - _margin(condition.args[0], sizes, environment)
    if not condition.is_Relational:
        if condition in (sympy.true, sympy.false):
            return 0 if condition else -1
        raise UnsupportedError(f"{condition} is not a comparison of sizes")
    try:
        excess = sizes.expression(condition.lhs, environment) - sizes.expression(condition.rhs, environment)
    except UnsupportedError:
        return _margin(_as_intervals(condition, sizes, environment), sizes, environment)
    margins_by_relation: dict[str, Dim] = {
        ">=": excess,
        ">": excess - 1,
        "<=": -excess,
        "<": -excess - 1,
        "==": minimum(excess, -excess),
        "!=": maximum(excess, -excess) - 1,
    }
    return margins_by_relation[condition.rel_op]


def _as_intervals(condition: Any, sizes: Sizes, environment: Any) -> Any:
    """A condition that is not integer arithmetic, such as `sqrt(n) > 3`, as the ranges of its symbol that meet it."""
    symbol, *others = condition.free_symbols
    known = sizes.symbol(symbol, environment)
    if others or known.high - known.low > _MOST_SIZES_TRIED >> 6:
        raise UnsupportedError(f"{condition} is not integer arithmetic; write it with * and //")
    holds = [bool(condition.xreplace({symbol: sympy.Integer(n)})) for n in range(known.low, known.high + 1)]
    edges = (np.flatnonzero(np.diff([False, *holds, False])) + known.low).tolist()
    return sympy.Or(*((symbol >= first) & (symbol < end) for first, end in zip(edges[::2], edges[1::2])))


def _at_every_size(size: Dim, grid: Mapping[Atom, Any]) -> Any:
    def value(atom: Atom) -> Any:
        if not atom.operands:
            return grid[atom]
        left, right = (_at_every_size(operand, grid) for operand in atom.operands)
        return np.minimum(left, right) if isinstance(atom, Minimum) else left // np.maximum(right, 1)

    return sum(math.prod(map(value, monomial)) * factor for monomial, factor in terms(size).items())


def _matters(guard: Any, margin: Dim, lengths: Sequence[Dim]) -> bool:
    """Not if it always holds, or if it only sets apart tensors with an axis of 1, as torch does for their strides."""
    symbols = sorted((atom for atom in atoms(margin) if isinstance(atom, Symbol)), key=repr)
    if lower(margin) >= 0 or math.prod(symbol.high - symbol.low + 1 for symbol in symbols) > _MOST_SIZES_TRIED:
        return lower(margin) < 0
    grid: dict[Atom, Any] = dict(zip(symbols, np.ix_(*(range(symbol.low, symbol.high + 1) for symbol in symbols))))
    fails = _at_every_size(margin, grid) < 0
    for length in lengths if isinstance(guard, sympy.Ne) else ():
        if all(atom in grid for atom in atoms(length) if not atom.operands):
            fails = fails & (_at_every_size(length, grid) > 1)
    return bool(np.any(fails))


def _recorded_guards(environment: Any) -> list[Any]:
    """Without those of torch 2.11's pooling, which asks for a remainder that cannot change its result."""
    conditions, is_idle = [], dict[str, bool]()
    for guard in environment.guards:
        condition = guard.expr.xreplace(environment.replacements)
        # Later traces repeat it from C++, which spells the remainder differently.
        spelling = str(condition).replace("PythonMod", "Mod")
        if not is_idle.setdefault(spelling, getattr(guard.sloc.framework_loc, "name", "") == "div_rtn"):
            conditions.append(condition)
    return list(dict.fromkeys(conditions))


def binding_guards(graph: fx.Graph) -> list[Any]:
    """The guards of the trace that inputs within their bounds can break."""
    environment, sizes = _environment(graph), Sizes()
    if environment is None or not environment.guards:
        return []
    told = symbols_told_by(node for node in graph.nodes if node.op == "placeholder")
    tensors = (node for node in graph.nodes if isinstance(node.meta.get("val"), torch.Tensor))
    lengths: list[Dim] = []
    for size in {size.node.expr for node in tensors for size, _ in _symbolic_sizes(node)}:
        try:
            lengths.append(sizes.expression(size, environment))
        except UnsupportedError:
            continue
    guards = _recorded_guards(environment)
    try:
        return [
            guard
            for guard in guards
            if guard.free_symbols and guard.free_symbols.issubset(told)
            if _matters(guard, _margin(guard, sizes, environment), lengths)
        ]
    except UnsupportedError as error:
        raise ExportError(f"the trace holds only for some sizes, and a run could not check which: {error}") from error


def with_guarded_inputs_in_use(program: ExportedProgram) -> ExportedProgram:
    """A partition sees only the inputs that its nodes use, so each guarded size gets a check that always passes."""
    guarded = {symbol for guard in binding_guards(program.graph) for symbol in guard.free_symbols}
    insert = Inserter(program.graph.output_node()) if guarded else None
    for node in user_placeholders(program):
        example = node.meta.get("val")
        for axis, size in enumerate(example.shape if isinstance(example, torch.Tensor) else [example]):
            if insert and isinstance(size, torch.SymInt) and guarded & size.node.expr.free_symbols:
                number = node if size is example else insert.call(torch.ops.aten.sym_size.int, node, axis)
                fits = insert.call(operator.lt, number, torch.iinfo(torch.int32).max)
                insert.call(torch.ops.aten._assert_scalar.default, fits, "a size fits in 32 bits")
                program.graph_module.recompile()
    return program


def with_checked_selections_in_use(program: ExportedProgram) -> ExportedProgram:
    """A size from data is checked where it is measured, and measured only if used. So each gets a use."""
    for module in (module for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)):
        for size in module.graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
            if free_unbacked_symbols(size.meta.get("val", 0)) and any(map(only_asserts, size.users)):
                insert = Inserter(size.next)
                number = insert.call(torch.ops.aten.scalar_tensor.default, size, dtype=torch.int32)
                holds = insert.call(torch.ops.aten.ge.Scalar, number, 0)
                insert.call(torch.ops.aten._assert_async.msg, holds, "a size is not negative")
                module.recompile()
    return program


def _asserted(check: fx.Node) -> Any:
    holds = check.all_input_nodes[0].meta["val"] if check.all_input_nodes else check.args[0]
    return holds.node.expr if isinstance(holds, torch.SymBool) else sympy.sympify(holds)


def is_met_within_bounds(check: fx.Node) -> bool:
    """Raises `UnsupportedError` if a partition could not make this check of sizes."""
    return lower(_margin(_asserted(check), Sizes(), _environment(check.graph))) >= 0


def conditions_of(graph: fx.Graph, sizes: Sizes, elsewhere: Container[fx.Node]) -> tuple[Condition, ...]:
    """The guards that the inputs of a partition decide, and its own checks of sizes."""
    environment, names = _environment(graph), symbols_told_by(node for node in graph.nodes if node.op == "placeholder")
    asserted = [_asserted(node) for node in graph.nodes if is_size_check(node) and node not in elsewhere]
    named = {symbol: sympy.Symbol(name, integer=True) for symbol, name in names.items()}
    conditions = (
        Condition(_margin(condition, sizes, environment), PythonPrinter().doprint(condition.xreplace(named)))
        for condition in dict.fromkeys((*binding_guards(graph), *asserted))
    )
    return tuple(condition for condition in conditions if lower(condition.margin) < 0)


def unseen_guards(graph: fx.Graph, tags: Mapping[fx.Node, str]) -> list[Any]:
    """Those that no partition's inputs decide."""
    inputs: dict[str, set[fx.Node]] = {tag: set() for tag in tags.values()}
    for node, tag in tags.items():
        inputs[tag].update(source for source in node.all_input_nodes if tags.get(source) != tag)
    told = list(map(symbols_told_by, inputs.values()))
    return [guard for guard in binding_guards(graph) if not any(map(guard.free_symbols.issubset, told))]
