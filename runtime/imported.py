"""Runs a delegate call that was exported for ExecuTorch's own Vulkan backend.

Its file says which inputs are dynamic, but not along which axes. So a run that leaves the recorded shapes gets a
plan in which the axes that it changed are symbols, and later runs that change the same axes share that plan.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from vkdelegate.runtime.execution.executable import Array
from vkdelegate.runtime.execution.partition import Partition
from vkdelegate.serialization.errors import InputError, damaged
from vkdelegate.serialization.executorch_blob import Blob, IntegerEntry, TensorEntry
from vkdelegate.serialization.files import digest
from vkdelegate.serialization.graph import Graph
from vkdelegate.serialization.payload import GraphSource
from vkdelegate.serialization.plan import Plan
from vkdelegate.serialization.symbolic import Dim, Symbol, atoms

_REMEMBERED_SHAPES = 256
_LOWEST_SIZES = (1, 2, 8, 32)  # a strided model has no result below some size, and is tried from each of these


class ImportedGraph:
    """A blob at given sizes, or else at those that it records. `place` tells it from every other call's."""

    def __init__(self, data: memoryview, place: str, sizes: dict[int, Any] | None = None) -> None:
        self.data, self.place, self._sizes = data, place, sizes
        self._digest = digest(data)
        self.blob = Blob(data, self._digest[:32])
        self.identity = digest(self._digest, place, repr(sizes), *(atom.key for atom in self._symbols()))

    def _symbols(self) -> list[Symbol]:
        dims = (
            dim for given in (self._sizes or {}).values() for dim in (given if isinstance(given, tuple) else [given])
        )
        return [atom for dim in dims for atom in atoms(dim) if isinstance(atom, Symbol)]

    def graph(self) -> Graph:
        # Slow to import, and a warm load does without.
        from vkdelegate.compiler.importers.executorch_vulkan.translation import BlobTranslator, check_operators

        check_operators(self.blob)
        try:
            return BlobTranslator(self.blob, self.place, self._sizes).graph()
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            if self._sizes is not None and isinstance(error, ValueError):
                raise InputError(f"the inputs' shapes do not fit the model: {error}") from error
            raise damaged("its Vulkan graph is inconsistent") from error

    def stored_plans(self) -> dict[str, tuple[Plan, ...]]:
        return {}


class ImportedPartition:
    def __init__(self, source: ImportedGraph, compile: Callable[[GraphSource], Partition]) -> None:
        self._source, self._compile, blob = source, compile, source.blob
        self._entries = [blob.entries[number] for number in blob.inputs]
        self.input_count, self.output_count = len(blob.inputs), len(blob.outputs)
        self._by_shapes: dict[tuple[Any, ...], Partition] = {}
        self._size_inputs: set[int] = set()
        if any(isinstance(entry, IntegerEntry) for entry in blob.entries):
            from vkdelegate.compiler.importers.executorch_vulkan.translation import check_operators, size_inputs

            # Its sizes are surely dynamic, so a plan at their bounds would seldom be used.
            check_operators(blob)
            self._size_inputs = size_inputs(blob)
        else:
            recorded = tuple(entry.shape for entry in self._entries if isinstance(entry, TensorEntry))
            self._by_shapes[recorded] = compile(source)

    def run(self, given: Sequence[Any]) -> list[Array]:
        numbers = self._source.blob.inputs
        given = [x if isinstance(entry, TensorEntry) else np.reshape(x, ()) for x, entry in zip(given, self._entries)]
        key = tuple(int(x) if number in self._size_inputs else np.shape(x) for number, x in zip(numbers, given))
        if key not in self._by_shapes:
            if len(self._by_shapes) == _REMEMBERED_SHAPES:
                self._by_shapes.clear()
            self._by_shapes[key] = self._partition_for(key)
        return self._by_shapes[key].run(given)

    def _partition_for(self, key: tuple[Any, ...]) -> Partition:
        numbers, source = self._source.blob.inputs, self._source
        for number, (entry, shape) in enumerate(zip(self._entries, key)):
            bound = entry.shape if isinstance(entry, TensorEntry) else None
            if bound is not None and (len(shape) != len(bound) or any(map(int.__gt__, shape, bound))):
                raise InputError(f"input {number} must have a shape within {list(bound)}, but has {list(shape)}")
        for sizes in self._generalized(key):
            with contextlib.suppress(InputError):
                return self._compile(ImportedGraph(source.data, source.place, dict(zip(numbers, sizes))))
        return self._compile(ImportedGraph(source.data, source.place, dict(zip(numbers, key))))

    def _generalized(self, key: tuple[Any, ...]) -> Iterator[list[Any]]:
        """Axes that were changed to the same size are one symbol, and so is an integer input of that value."""
        bounds: dict[int, int] = {}
        for entry, shape in zip(self._entries, key):
            for size, bound in zip(shape, entry.shape) if isinstance(entry, TensorEntry) else ():
                if size != bound:
                    bounds[size] = min(bound, bounds.get(size, bound))
        for low in (low for low in _LOWEST_SIZES if bounds and low <= min(bounds)):
            symbols: dict[int, Dim] = {
                size: Symbol(f"s{n}", low, high).expr for n, (size, high) in enumerate(bounds.items())
            }
            yield [
                tuple(size if size == bound else symbols[size] for size, bound in zip(given, entry.shape))
                if isinstance(entry, TensorEntry)
                else symbols.get(given, given)
                for entry, given in zip(self._entries, key)
            ]
