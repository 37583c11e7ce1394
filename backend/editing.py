"""Edits an exported program."""

import copy
import operator
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from executorch.backends.transforms.utils import create_constant_placeholder
from torch import fx
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind


def editable_copy(program: ExportedProgram) -> ExportedProgram:
    """It shares the weights and the trace's symbols."""
    twin = copy.copy(program)
    twin._graph_module = copy.deepcopy(program.graph_module, {id(x): x for x in program.graph_module.meta.values()})
    for node, original in zip(twin.graph.nodes, program.graph.nodes):
        node.name = original.name  # a copy renames one that hides a builtin, such as `input`
    twin._graph_signature = copy.deepcopy(program.graph_signature)
    twin._module_call_graph = copy.deepcopy(program.module_call_graph)
    twin._state_dict, twin._constants = dict(program.state_dict), dict(program.constants)
    return twin


def add_constant(program: ExportedProgram, name: str, tensor: torch.Tensor) -> fx.Node:
    program._state_dict = dict(program.state_dict)  # which other programs may share
    name = f"{name}_{len(program.state_dict)}"  # for a name that is taken, ExecuTorch gives the earlier constant
    with program.graph.inserting_before(next(iter(program.graph.nodes))):
        node: fx.Node = create_constant_placeholder(program, program.graph, name, InputKind.PARAMETER, tensor)
    return node


def storage_of(node: object) -> int | None:
    """The same for a tensor and its views."""
    example = node.meta.get("val") if isinstance(node, fx.Node) else None
    return example.untyped_storage()._cdata if isinstance(example, torch.Tensor) else None


def written_storages(graph: fx.Graph) -> set[int | None]:
    """Those that its nodes change in place."""
    operators = (node for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload))
    return {storage_of(node.args[0]) for node in operators if node.target._schema.is_mutable} - {None}


class Inserter:
    """Adds nodes before `user`, as part of its module, each with an example of its result."""

    def __init__(self, user: fx.Node) -> None:
        self.user = user
        self.result: Any = user.meta.get("val")
        examples = (node.meta.get("val") for node in chain((user, *user.all_input_nodes), user.graph.nodes))
        self._mode = next(x.fake_mode for x in examples if isinstance(x, FakeTensor))

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        # The next trace gives a new size from data its place.
        ignoring_sizes = self._mode.shape_env.ignore_fresh_unbacked_symbols if self._mode.shape_env else nullcontext
        with self.user.graph.inserting_before(self.user), self._mode, ignoring_sizes():
            node = self.user.graph.call_function(op, args, kwargs)
            node.meta = {**self.user.meta, "val": op(*fx.node.map_arg(args, lambda n: n.meta["val"]), **kwargs)}
        if op is not self.user.target:
            node.meta.pop("unbacked_bindings", None)  # the sizes from data that the user's own result defines
        return node

    def item(self, results: fx.Node, number: int) -> fx.Node:
        return self.call(operator.getitem, results, number)
