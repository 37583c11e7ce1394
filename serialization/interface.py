"""How a model's arguments and result map to a method's flat inputs and outputs. It is JSON in the appendix."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeAlias

from vkdelegate.serialization.errors import FormatError, damaged
from vkdelegate.serialization.pte import Method, ProgramFile

INTERFACE_VERSION = 1
_ENTRY = "interface"
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

Constant: TypeAlias = bool | int | float | str | None
# A leaf is the number of a flat input or output. None stands for itself.
Tree: TypeAlias = "int | Branch | None"


@dataclass(frozen=True)
class Branch:
    kind: Literal["tuple", "list", "dict", "namedtuple"]
    items: tuple[tuple[Constant, Tree], ...]  # each with its key, field or position


@dataclass(frozen=True)
class Interface:
    input_names: tuple[str, ...]
    arguments: Mapping[str, Tree]  # those that were traced
    result: Tree
    positional: tuple[str, ...]  # the names of the arguments that may be given by position
    fixed: Mapping[int, Constant] = field(default_factory=dict)  # the flat inputs that the trace made constants of
    defaults: Mapping[str, Constant] = field(default_factory=dict)  # of the arguments that were not traced


def leaves(tree: Tree, path: tuple[Constant, ...] = ()) -> Iterator[tuple[int, tuple[Constant, ...]]]:
    """Each with the keys that lead to it."""
    if isinstance(tree, Branch):
        for key, item in tree.items:
            yield from leaves(item, (*path, key))
    elif tree is not None:
        yield tree, path


def interface_appendix(interfaces: Mapping[str, Interface]) -> dict[str, bytes]:
    methods = {name: {**asdict(item), "fixed": list(item.fixed.items())} for name, item in interfaces.items()}
    return {_ENTRY: json.dumps({"version": INTERFACE_VERSION, "methods": methods}).encode()}


def read_interface(file: ProgramFile, method: Method) -> Interface | None:
    """None for a file from ExecuTorch's own flow, or from vkdelegate 0.1."""
    if _ENTRY not in file.appendix:
        return None
    try:
        stored = json.loads(file.appendix[_ENTRY])
        if stored["version"] > INTERFACE_VERSION:
            raise FormatError(f"the names in {file.name} have format version {stored['version']}. Upgrade vkdelegate")
        interface = _interface(stored["methods"][method.name])
        if not _fits(interface, method):
            raise ValueError
    except _UNREADABLE as error:
        raise damaged(f"the names of the inputs and outputs of '{method.name}' cannot be read") from error
    return interface


def inferred_interface(method: Method, input_names: Sequence[str]) -> Interface:
    """For a file that records none: from ExecuTorch's notes if they are torch's JSON, and otherwise flat."""
    with contextlib.suppress(*_UNREADABLE):
        (_, call), (_, result) = map(json.loads, method.structure)
        numbers = itertools.count()
        by_position, by_keyword = (_noted_branch(part, numbers).items for part in call["children_spec"])
        # The name of a nested argument is lost, though those of its parts are not.
        named = {input_names[tree] if isinstance(tree, int) else f"input_{n}": tree for n, tree in by_position}
        arguments = named | {str(name): tree for name, tree in by_keyword}
        interface = Interface(tuple(input_names), arguments, _noted_tree(result, itertools.count()), tuple(named))
        if _fits(interface, method):
            return interface
    outputs = Branch("tuple", tuple(enumerate(range(len(method.outputs)))))
    flat: dict[str, Tree] = {name: number for number, name in enumerate(input_names)}
    return Interface(tuple(input_names), flat, 0 if len(method.outputs) == 1 else outputs, tuple(input_names))


def _noted_tree(note: Any, numbers: Iterator[int]) -> Tree:
    return next(numbers) if note["type"] is None else _noted_branch(note, numbers)


def _noted_branch(note: Any, numbers: Iterator[int]) -> Branch:
    items = [_noted_tree(child, numbers) for child in note["children_spec"]]
    # The context of a dict or of a transformers output is its keys.
    keys = json.loads(note["context"]) if str(note["context"]).startswith("[") else None
    if keys is not None and len(keys) == len(items) and all(isinstance(key, Constant) for key in keys):
        return Branch("dict", tuple(zip(keys, items)))
    return Branch("list" if note["type"] == "builtins.list" else "tuple", tuple(enumerate(items)))


def _interface(record: Any) -> Interface:
    return Interface(
        tuple(record["input_names"]),
        {name: _tree(tree) for name, tree in record["arguments"].items()},
        _tree(record["result"]),
        tuple(record["positional"]),
        dict(record["fixed"]),
        record["defaults"],
    )


def _tree(record: Any) -> Tree:
    if record is None or isinstance(record, int):
        return record
    return Branch(record["kind"], tuple((key, _tree(item)) for key, item in record["items"]))


def _fits(interface: Interface, method: Method) -> bool:
    inputs = sorted(number for tree in interface.arguments.values() for number, _ in leaves(tree))
    return (
        inputs == list(range(len(method.inputs)))
        and len(interface.input_names) == len(inputs)
        and all(0 <= number < len(method.outputs) for number, _ in leaves(interface.result))
    )
