"""Input and output files."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from vkdelegate.serialization.dtypes import FLOATS, ITEMSIZE, NUMPY_DTYPES
from vkdelegate.serialization.errors import FormatError, InputError
from vkdelegate.serialization.plan import Parameter
from vkdelegate.serialization.symbolic import Atom, evaluate, lower, upper

Array = NDArray[Any]

_NUMPY_MAGICS = (np.lib.format.MAGIC_PREFIX, b"PK")
_NUMBERED = re.compile(r"arr_\d+")
_TYPICAL_COUNT = 1 << 12  # for an integer input whose bound, if it has one, is larger
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"{name[0].upper()}{ITEMSIZE[name] * 8}": name for name in NUMPY_DTYPES if name not in ("bool", "bfloat16")},
}


def _read(path: Path) -> dict[str, Array]:
    """The arrays by name. That of a .npy file has none."""
    try:
        if path.suffix.lower() == ".safetensors":
            return {
                name: np.ndarray(item["shape"], NUMPY_DTYPES[_SAFETENSORS_DTYPES[item["dtype"]]], item["data"])
                for name, item in safetensors.deserialize(path.read_bytes())
            }
        with path.open("rb") as file:
            if not file.peek().startswith(_NUMPY_MAGICS):
                raise ValueError("a photo or a recording has to be decoded first")
            contents = np.load(file, allow_pickle=False)
            if isinstance(contents, np.ndarray):
                return {"": contents}
            return {name: np.asarray(contents[name]) for name in contents}
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # numpy's parser lets many kinds through
        cause = "it holds Python objects" if "allow_pickle" in str(error) else error
        raise FormatError(
            f"{path} is not a .npy, .npz or .safetensors file of numbers ({cause}). Write it with numpy.save"
        ) from error


def _name_and_path(argument: str) -> tuple[str | None, str]:
    name, _, path = argument.partition("=")
    return (None, argument) if not path or os.path.exists(argument) else (name, path)


def input_paths(arguments: Sequence[str]) -> list[str]:
    return [path for _, path in map(_name_and_path, arguments)]


def _entries(argument: str, names: Sequence[str]) -> list[tuple[str, str, Array]]:
    name, path = _name_and_path(argument)
    if name is None:
        arrays = _read(Path(path))
        return [(path, key, arrays[key]) for key in sorted(arrays, key=lambda key: (len(key), key))]  # arr_2, arr_10
    if name not in names:
        raise InputError(f"'{name}' is not an input, nor '{argument}' a file. The inputs are: {', '.join(names)}")
    arrays = _read(Path(path))
    if len(arrays) != 1 and name not in arrays:
        raise InputError(f"{path} holds {len(arrays)} arrays, and none is named '{name}'")
    return [(path, name, arrays[name] if name in arrays else arrays.popitem()[1])]


def read_inputs(arguments: Sequence[str], expected: Sequence[Parameter]) -> list[Array]:
    """Arrays that are named after inputs go to those; all others fill the remaining inputs in order."""
    names = [item.name for item in expected]
    entries = [entry for argument in arguments for entry in _entries(argument, names)]
    named = {name: array for _, name, array in entries if name in names}
    unnamed = [array for _, name, array in entries if name not in names]
    if len(named) + len(unnamed) != len(names) or len(entries) != len(names):
        given = ", ".join(name or path for path, name, _ in entries)
        raise InputError(
            f"the model takes {len(names)} input(s) ({', '.join(names)}), but got {len(entries)} ({given})"
        )
    # Several arrays of one file have no order that a user could rely on, unless numpy numbered them.
    strays = [(path, name) for path, name, _ in entries if name not in ("", *names) and not _NUMBERED.fullmatch(name)]
    for path, name in strays:
        if sum(other == path for other, _ in strays) > 1:
            raise InputError(f"{path} holds '{name}', which is not an input. Name its arrays: {', '.join(names)}")
    return [named[name] if name in named else unnamed.pop(0) for name in names]


def made_up_inputs(expected: Sequence[Parameter], sizes: Mapping[Atom, int] | None = None) -> list[Array]:
    """At `sizes`, or else the largest: random floats, ones for ids and masks, and 0 for a lone integer (a position)."""
    generator = np.random.default_rng(0)

    def made_up(item: Parameter) -> Any:
        shape = [evaluate(size, sizes or {}) for size in item.shape]
        if item.equals is not None:
            return min(upper(item.equals), max(lower(item.equals), _TYPICAL_COUNT))
        return generator.standard_normal(shape) if item.dtype in FLOATS else np.full(shape, shape not in ([], [1]))

    return [np.asarray(made_up(item), NUMPY_DTYPES[item.dtype]) for item in expected]
