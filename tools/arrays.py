"""Input and output files."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.serialization.dtypes import FLOATS, NUMPY_DTYPES
from vkdelegate.serialization.errors import FormatError, InputError
from vkdelegate.serialization.files import atomic_write
from vkdelegate.serialization.plan import Parameter
from vkdelegate.serialization.symbolic import upper

Array = NDArray[Any]


def _read(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            contents = np.load(file, allow_pickle=False)
            return {"": contents} if isinstance(contents, np.ndarray) else dict(contents)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise FormatError(f"{path} is not a .npy or .npz file of numbers. Write it with numpy.save") from error


def read_inputs(paths: Sequence[Path], expected: Sequence[Parameter]) -> list[Array]:
    """Arrays of a .npz that are named after inputs go to those; all others fill the remaining inputs in order."""
    names = [item.name for item in expected]
    entries = [(path, name, array) for path in paths for name, array in _read(path).items()]
    named = {name: array for _, name, array in entries if name in names}
    unnamed = [array for _, name, array in entries if name not in names]
    if len(named) + len(unnamed) != len(names) or len(entries) != len(names):
        given = ", ".join(name or path.name for path, name, _ in entries)
        raise InputError(
            f"the model takes {len(names)} input(s) ({', '.join(names)}), but got {len(entries)} ({given})"
        )
    for path, name, _ in entries:
        if name and name not in names and not name.startswith("arr_") and len(unnamed) > 1:
            raise InputError(f"{path} holds '{name}', which is not an input. Name its arrays: {', '.join(names)}")
    return [named[name] if name in named else unnamed.pop(0) for name in names]


def made_up_inputs(expected: Sequence[Parameter]) -> list[Array]:
    """At the largest sizes: random floats, and ones elsewhere, which suit both ids and masks."""
    generator = np.random.default_rng(0)
    shapes = [[upper(size) for size in item.shape] for item in expected]
    return [
        np.asarray(
            generator.standard_normal(shape) if item.dtype in FLOATS else np.ones(shape), NUMPY_DTYPES[item.dtype]
        )
        for item, shape in zip(expected, shapes)
    ]


def write_outputs(path: Path, outputs: Sequence[Array]) -> None:
    # The .npy format has no bfloat16, and float32 holds each of its values exactly.
    arrays: dict[str, Any] = {
        f"output_{number}": array.astype(np.float32) if array.dtype == NUMPY_DTYPES["bfloat16"] else array
        for number, array in enumerate(outputs)
        if array.dtype != object
    }
    try:
        with atomic_write(path) as file:
            np.savez(file, **arrays)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
