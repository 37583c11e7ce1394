"""Reads from a trace how the model is called, and what structure it returns."""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils._pytree import TreeSpec, tree_structure, treespec_dumps

from vkdelegate.backend.examples import user_placeholders
from vkdelegate.serialization.interface import Branch, Constant, Interface, Tree

_PARAMETERS = "vkdelegate_parameters"
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def note_parameters(program: ExportedProgram, forward: Callable[..., Any]) -> None:
    """A trace itself knows neither the positions of its keyword inputs, nor the arguments that were left out."""
    parameters = inspect.signature(forward).parameters.values()
    program.graph_module.meta[_PARAMETERS] = (
        [item.name for item in parameters if item.kind in _BY_POSITION],
        {item.name: item.default for item in parameters if isinstance(item.default, Constant)},
    )


def interface_of(program: ExportedProgram) -> Interface:
    call, signature = program.module_call_graph[0].signature, program.graph_signature
    assert call is not None
    inputs = [spec.arg for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
    outputs = [spec.arg for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]

    by_position, by_keyword = call.in_spec.children()
    traced = list(call.forward_arg_names or (f"input_{n}" for n in range(by_position.num_children)))
    traced = traced[: by_position.num_children]
    numbers = itertools.count()
    trees = [_tree(spec, numbers) for spec in (*by_position.children(), *by_keyword.children())]
    arguments = dict(zip((*traced, *by_keyword.context), trees))
    declared, defaults = program.graph_module.meta.get(_PARAMETERS, ((), {}))
    results = (None if isinstance(x, ConstantArgument) and x.value is None else n for n, x in enumerate(outputs))
    return Interface(
        tuple(node.name for node in user_placeholders(program)),
        arguments,
        _tree(call.out_spec, results),
        (*traced, *declared[len(traced) :]),
        {number: item.value for number, item in enumerate(inputs) if isinstance(item, ConstantArgument)},
        {name: value for name, value in defaults.items() if name not in arguments},
    )


def flatten_unwritable_structure(program: ExportedProgram) -> None:
    """ExecuTorch writes its own note of the structure, and fails on a type that is not registered for that."""

    def writable(spec: TreeSpec) -> TreeSpec:
        try:
            treespec_dumps(spec)
        except (NotImplementedError, TypeError):
            return tree_structure((0,) * spec.num_leaves)
        return spec

    if call := program.module_call_graph[0].signature:
        call.in_spec, call.out_spec = writable(call.in_spec), writable(call.out_spec)


def _tree(spec: TreeSpec, numbers: Iterator[int | None]) -> Tree:
    if spec.is_leaf():
        return next(numbers)
    items = [_tree(child, numbers) for child in spec.children()]
    # The context of a named tuple is its class. A result such as that of `torch.max` is its own type.
    if fields := getattr(spec.context, "_fields", None) or _fields_of_torch_result(spec.type):
        return Branch("namedtuple", tuple(zip(fields, items)))
    if (keys := _keys(spec)) is not None:
        return Branch("dict", tuple(zip(keys, items)))
    return Branch("list" if spec.type is list else "tuple", tuple(enumerate(items)))


def _fields_of_torch_result(kind: Any) -> Sequence[str]:
    return kind.__match_args__ if kind.__module__ == "torch.return_types" else ()


def _keys(spec: TreeSpec) -> list[Constant] | None:
    """Of a dict, a dataclass or a transformers output. None for a container that does not name its items."""
    keys = spec.context
    if spec.type is defaultdict:
        _factory, keys = keys
    elif isinstance(keys, list) and keys and all(isinstance(part, list) for part in keys):
        keys = keys[0]  # a dataclass, which then lists the fields that are None
    if not isinstance(keys, list | tuple) or len(keys) != spec.num_children:
        return None
    return [key if isinstance(key, Constant) else str(key) for key in keys]
