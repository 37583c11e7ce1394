"""Writes the bodies of `cond`, `while_loop`, `scan` and `map` into the graph that calls them.

All that is done to a program then reaches inside them too, and they end up in one partition with what is around them.
"""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from vkdelegate.backend.control_flow.operators import BEGIN_LOOP, CHOOSE, END_LOOP
from vkdelegate.backend.editing import Inserter, add_constant, editable_copy, storage_of, written_storages
from vkdelegate.backend.numbers import numbers_to_tensors
from vkdelegate.backend.translator import is_data_check
from vkdelegate.serialization.errors import ExportError

_aten = torch.ops.aten
_CONSTRUCTS = ("cond", "while_loop", "scan", "map_impl")
_INSIDE = "vkdelegate_inside"  # in a node's custom metadata, which later traces keep
_SIDES = "vkdelegate_sides"  # of the branches that a node is in, innermost first
# Between two looks of the host at a while loop's condition. Those past its end cost their barriers.
_STEPS_IN_A_ROUND = 4
_ROUNDS = 2  # the first may only bring out what was inside an autocast


def construct_of(node: fx.Node) -> str | None:
    name = node.target.name() if isinstance(node.target, torch._ops.HigherOrderOperator) else None
    return name if name in _CONSTRUCTS else None


def has_control_flow(program: ExportedProgram) -> bool:
    modules = (module for module in program.graph_module.modules() if isinstance(module, fx.GraphModule))
    return any(construct_of(node) for module in modules for node in module.graph.nodes)


def bodies_of(node: fx.Node) -> Iterator[tuple[fx.Graph, dict[fx.Node, Any]]]:
    """Each graph that a branch or a loop calls, with what it takes unchanged from outside, by its placeholder."""
    captured: Any = node.args[-1] if construct_of(node) else None
    for attribute in node.all_input_nodes if captured else ():
        if attribute.op == "get_attr" and node.graph.owning_module:
            body: Any = node.graph.owning_module.get_submodule(str(attribute.target)).graph
            yield body, dict(zip(reversed(body.find_nodes(op="placeholder")), reversed(captured)))


def construct_around(node: fx.Node) -> str | None:
    """Such as "while_loop", for a node that comes from a body."""
    name: str | None = (node.meta.get("custom") or {}).get(_INSIDE)
    return name


def flatten_control_flow(program: ExportedProgram) -> ExportedProgram:
    numbers = itertools.count()
    for _ in range(_ROUNDS):
        if not has_control_flow(program):
            break
        program = editable_copy(program)
        with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
            _flatten(program.graph_module, numbers)
        _lift_constants(program)
        for begin in program.graph.find_nodes(op="call_function", target=BEGIN_LOOP):
            *others, captured = begin.args
            begin.args = (*others, [x for x in captured if x.op != "placeholder"])  # weights stay with their layers
        _confine_checks(numbers_to_tensors(program).graph)
        program.graph_module.recompile()
        program = program.run_decompositions({})
    return program


def _flatten(module: fx.GraphModule, numbers: Iterator[int]) -> None:
    for node in [node for node in module.graph.nodes if construct_of(node)]:
        bodies = [source for source in node.all_input_nodes if source.op == "get_attr"]
        writer = _Writer(node, module, numbers)
        results = getattr(writer, str(construct_of(node)))(*node.args)
        for taken in list(node.users):
            taken.replace_all_uses_with(writer.restored(results[taken.args[1]], taken.meta.get("val")))
            module.graph.erase_node(taken)
        module.graph.erase_node(node)
        for body in (body for body in bodies if not body.users):
            module.graph.erase_node(body)
            module.delete_submodule(str(body.target))


def _lift_constants(program: ExportedProgram) -> None:
    """A body holds a tensor that it makes from literals as an attribute, where a program takes it as an input."""
    for node in program.graph.find_nodes(op="get_attr"):
        if isinstance(tensor := getattr(program.graph_module, str(node.target)), torch.Tensor):
            node.replace_all_uses_with(add_constant(program, f"constant_{node.target}", tensor))
            program.graph.erase_node(node)


def _confine_checks(graph: fx.Graph) -> None:
    """A check in a branch passes when that branch is not taken."""
    conditions = {node.args[0]: node.args[1] for node in graph.find_nodes(op="call_function", target=CHOOSE)}
    for check in filter(is_data_check, list(graph.nodes)):
        for name, is_true_side in check.meta.get(_SIDES, ()):
            insert = Inserter(check)
            holds = insert.call(_aten.ne.Scalar, insert.call(_aten.reshape.default, check.args[0], []), 0)
            sides = [[holds], [insert.call(_aten.scalar_tensor.default, True, dtype=torch.bool)]]
            chosen = insert.call(CHOOSE, name, conditions[name], *(sides if is_true_side else sides[::-1]))
            check.update_arg(0, insert.item(chosen, 0))


def _example(value: Any) -> Any:
    return value.meta.get("val") if isinstance(value, fx.Node) else value


def _written_arguments(*bodies: fx.GraphModule) -> list[int]:
    """The places of those that any of the bodies changes in place."""

    def of_body(graph: fx.Graph) -> set[int]:
        written = written_storages(graph)
        return {place for place, node in enumerate(graph.find_nodes(op="placeholder")) if storage_of(node) in written}

    return sorted(set().union(*(of_body(body.graph) for body in bodies)))


class _Writer(Inserter):
    """Has a method for each construct, which takes its arguments and gives its results, all as tensors."""

    def __init__(self, user: fx.Node, module: fx.GraphModule, numbers: Iterator[int]) -> None:
        super().__init__(user)
        self._module, self._numbers = module, numbers
        self._construct = str(construct_of(user)).removesuffix("_impl")
        self._name = f"{self._construct}{next(numbers)}"

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self._marked(super().call(op, *args, **kwargs))

    def _marked(self, node: fx.Node) -> fx.Node:
        outer = self.user.meta.get("custom", {})
        node.meta["custom"] = {_INSIDE: self._construct, **outer, **node.meta.get("custom", {})}
        return node

    def cond(self, condition: Any, if_true: fx.Node, if_false: fx.Node, operands: Sequence[Any]) -> list[Any]:
        bodies, condition = (self._body(if_true), self._body(if_false)), self._tensor(condition)
        written, sides = _written_arguments(*bodies), []
        for body, is_true_side in zip(bodies, (True, False)):
            own = [self.call(_aten.clone.default, x) if place in written else x for place, x in enumerate(operands)]
            sides.append([*self._inline(body, own, is_true_side), *(own[place] for place in written)])
        results = self._choose(condition, *sides)
        return self._write_back(results, [operands[place] for place in written])

    def while_loop(self, test: fx.Node, step: fx.Node, carried: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        condition, body = self._body(test), self._body(step)
        written = [place - len(carried) for place in _written_arguments(body)]
        if _written_arguments(condition) or any(place < 0 for place in written):
            raise ExportError(
                "a while_loop changes a tensor in place in its condition, or one that it carries. "
                "Have its body return the new value instead"
            )
        initial = [*map(self._tensor, carried), *(captured[place] for place in written)]
        current = self._begin(_STEPS_IN_A_ROUND, initial, [], captured)
        arguments = [*map(self.restored, current, map(_example, carried)), *captured]
        for place, value in zip(written, current[len(carried) :]):
            arguments[len(carried) + place] = self.call(_aten.clone.default, value)
        (goes_on,) = self._inline(condition, arguments)
        changed = [*self._inline(body, arguments, True), *(arguments[len(carried) + place] for place in written)]
        following = self._choose(goes_on, changed, current)
        results = self._each(self.call(END_LOOP, self._name, _STEPS_IN_A_ROUND, initial, following, [], goes_on))
        return self._write_back(results, initial[len(carried) :])

    def scan(self, step: fx.Node, initial: Sequence[Any], scanned: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        body, steps = self._body(step), _example(scanned[0]).shape[0]
        if _written_arguments(body):
            raise ExportError(f"the body of a {self._construct} changes a tensor in place. Carry it through a scan")
        if isinstance(steps, torch.SymInt):
            steps = self.call(_aten.sym_size.int, scanned[0], 0)
        results = self._inline(body, [*self._begin(steps, initial, scanned, captured), *captured])
        following, rows = results[: len(initial)], [row for row in results[len(initial) :] if row is not None]
        ends = iter(self._each(self.call(END_LOOP, self._name, steps, list(initial), following, rows, None)))
        return [result and next(ends) for result in results]

    def map_impl(self, step: fx.Node, scanned: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        return self.scan(step, [], scanned, captured)

    def restored(self, tensor: Any, example: Any) -> Any:
        """An integer passes through a mark as a tensor."""
        return (
            self.call(_aten._local_scalar_dense.default, tensor) if isinstance(example, int | torch.SymInt) else tensor
        )

    def _tensor(self, value: Any) -> Any:
        example = _example(value)
        if example is None or isinstance(example, torch.Tensor):
            return value
        dtype = torch.bool if isinstance(example, bool | torch.SymBool) else torch.int64
        return self.call(_aten.scalar_tensor.default, value, dtype=dtype)

    def _each(self, results: fx.Node) -> list[fx.Node]:
        return [self.item(results, number) for number in range(len(results.meta["val"]))]

    def _choose(self, condition: fx.Node, if_true: Sequence[Any], if_false: Sequence[Any]) -> list[Any]:
        present = ([x for x in side if x is not None] for side in (if_true, if_false))
        chosen = iter(self._each(self.call(CHOOSE, self._name, condition, *present)))
        return [result and next(chosen) for result in if_true]

    def _begin(self, steps: Any, initial: Sequence[Any], scanned: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        tensors = [x for x in captured if isinstance(_example(x), torch.Tensor)]
        tensors.append(self._tensor(0))  # if all of its tensors were literals, a trace would try to run the mark
        return self._each(self.call(BEGIN_LOOP, self._name, steps, list(initial), list(scanned), tensors))

    def _write_back(self, results: list[Any], written: Sequence[fx.Node]) -> list[Any]:
        """The last of the results are the new values of tensors that were changed in place."""
        for tensor, value in zip(written, results[len(results) - len(written) :]):
            self.call(_aten.copy_.default, tensor, value)
        return results

    def _body(self, attribute: fx.Node) -> fx.GraphModule:
        body: Any = copy.deepcopy(self._module.get_submodule(str(attribute.target)))
        _flatten(body, self._numbers)
        return body  # type: ignore[no-any-return]

    def _inline(self, body: fx.GraphModule, arguments: Sequence[Any], is_true_side: bool | None = None) -> list[Any]:
        graph, own = self.user.graph, self.user.meta
        copies: dict[fx.Node, Any] = dict(zip(body.graph.find_nodes(op="placeholder"), arguments))
        for node in (node for node in body.graph.nodes if node.op not in ("placeholder", "output")):
            with graph.inserting_before(self.user):
                copies[node] = new = self._marked(graph.node_copy(node, copies.__getitem__))
            if node.op == "get_attr":
                new.target = f"attribute{next(self._numbers)}"
                setattr(self._module, new.target, getattr(body, str(node.target)))
            new.meta["nn_module_stack"] = new.meta.get("nn_module_stack") or own.get("nn_module_stack", {})
            if is_true_side is not None:
                new.meta[_SIDES] = (*new.meta.get(_SIDES, ()), (self._name, is_true_side))
        results = fx.node.map_arg(body.graph.output_node().args[0], copies.__getitem__)
        return list(map(self._tensor, results if isinstance(results, list | tuple) else [results]))
