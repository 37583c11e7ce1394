"""Between a call as the model's `forward` takes it, and the flat inputs and outputs of a run."""

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.interface import Branch, Constant, Interface, Tree, leaves

_MISSING = object()


class Caller:
    def __init__(self, method: str, interface: Interface) -> None:
        self._method, self._interface = method, interface
        self._blank = [interface.fixed.get(number, _MISSING) for number in range(len(interface.input_names))]
        # A part of a nested argument may also be given by the name that `Program.methods` has for it.
        by_flat_name = {name: n for n, name in enumerate(interface.input_names) if name not in interface.defaults}
        self._arguments: dict[str, Tree] = {**by_flat_name, **interface.arguments}
        self._places: dict[tuple[Any, ...], list[int]] = {}
        self.result = _builder(interface.result)

    def inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        form = (len(args), *kwargs)
        if (places := self._places.get(form)) is None:
            flat = self._bind(args, kwargs)
            self._remember(form, (*self._interface.positional[: len(args)], *kwargs))
            return flat
        flat = self._blank.copy()
        for place, value in zip(places, (*args, *kwargs.values())):
            flat[place] = value
        return flat

    def _remember(self, form: tuple[Any, ...], names: Sequence[str]) -> None:
        """If each argument is one tensor, a later call of this form needs no checks."""
        trees = [self._arguments.get(name) for name in names]
        places = [tree for tree in trees if isinstance(tree, int) and tree not in self._interface.fixed]
        if len(places) == len(names):
            self._places[form] = places

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        positional, flat = self._interface.positional, [_MISSING] * len(self._blank)
        if len(args) > len(positional):
            counts = f"takes {len(positional)} argument(s) by position, but got {len(args)}"
            raise InputError(f"'{self._method}' {counts}. {self._usage()}")
        for name, value in (*zip(positional, args), *kwargs.items()):
            if name in self._arguments:
                self._flatten(name, value, self._arguments[name], flat)
            elif name in self._interface.defaults:
                _check_fixed(name, value, self._interface.defaults[name])
            elif value is not None or name not in positional:
                raise InputError(f"'{self._method}' was not exported with an argument '{name}'. {self._usage()}")
        for number, value in enumerate(flat):
            if value is _MISSING:
                flat[number] = self._left_out(number)
        return flat

    def _flatten(self, name: str, value: Any, tree: Tree, flat: list[Any]) -> None:
        if isinstance(tree, Branch):
            for (key, item), part in zip(tree.items, _parts(name, value, tree)):
                self._flatten(f"{name}[{key!r}]", part, item, flat)
        elif tree is not None:
            if flat[tree] is not _MISSING:
                raise InputError(f"'{self._method}' got the argument '{name}' twice")
            if self._blank[tree] is not _MISSING:
                _check_fixed(name, value, self._interface.fixed[tree])
            flat[tree] = value

    def _left_out(self, number: int) -> Any:
        if self._blank[number] is _MISSING:
            name = next(name for name, tree in self._interface.arguments.items() if number in dict(leaves(tree)))
            raise InputError(f"'{self._method}' needs the argument '{name}'. {self._usage()}")
        return self._blank[number]

    def _usage(self) -> str:
        return f"It takes: {', '.join(self._interface.arguments) or 'nothing'}"


def _check_fixed(name: str, value: Any, fixed: Constant) -> None:
    is_constant = isinstance(value, Constant | np.generic)
    if value is not fixed and not (is_constant and value == fixed):
        shown = repr(value) if is_constant else f"a {type(value).__name__}"
        raise InputError(f"'{name}' was fixed to {fixed!r} at export, but is {shown}. Export with that argument")


def _parts(name: str, value: Any, branch: Branch) -> Sequence[Any]:
    """What `value` holds, in the order of the branch's items."""
    keys: list[Any] = [key for key, _ in branch.items]
    if branch.kind != "dict":
        if isinstance(value, tuple | list) and len(value) == len(keys):
            return value
        found = f"has {len(value)}" if isinstance(value, tuple | list) else f"is a {type(value).__name__}"
        raise InputError(f"'{name}' must be a {branch.kind} of {len(keys)} item(s), but {found}")
    # A dataclass is taken for the dict of its fields. Tracing leaves out those that are None.
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    if {key for key, part in fields.items() if part is not None or key in keys} != set(keys):
        found = f"has {list(fields)}" if fields else f"is a {type(value).__name__} with none"
        raise InputError(f"'{name}' must be a dict with the keys {keys}, but {found}")
    return [fields[key] for key in keys]


def _builder(tree: Tree) -> Callable[[Sequence[Any]], Any]:
    """A function from the flat outputs to the model's structure."""
    if not isinstance(tree, Branch):
        return (lambda _: None) if tree is None else itemgetter(tree)
    parts = {key: _builder(item) for key, item in tree.items}
    if tree.kind == "dict":
        return lambda flat: {key: build(flat) for key, build in parts.items()}
    make: Any = list if tree.kind == "list" else tuple
    if tree.kind == "namedtuple":
        make = namedtuple("Result", list(map(str, parts)), rename=True)._make  # type: ignore[attr-defined]
    return lambda flat: make([build(flat) for build in parts.values()])
