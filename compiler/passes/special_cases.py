"""Graphs in which some dynamic sizes are fixed. Each gets a plan of its own."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from vkdelegate.serialization import symbolic
from vkdelegate.serialization.graph import Graph
from vkdelegate.serialization.substitution import substituted
from vkdelegate.serialization.symbolic import Atom, upper

_MOST_EMPTY_CASES = 15  # every combination of four sizes


def _with_fixed(graph: Graph, sizes: Mapping[Atom, int]) -> Graph | None:
    """None if the model rules these sizes out."""
    fixed = substituted(graph, new_size=lambda size: symbolic.replace(size, sizes.get))
    lengths = (size for value in fixed.values for size in value.shape)
    if any(upper(size) < 0 for size in (*lengths, *(condition.margin for condition in fixed.conditions))):
        return None
    return replace(fixed, symbols=tuple(symbol for symbol in graph.symbols if symbol not in sizes), may_be_zero=())


def empty_cases(graph: Graph) -> Iterator[Graph]:
    """Kernels for a dynamic size count on one element or more, while lowering knows what to do with none."""
    counts = range(1, len(graph.may_be_zero) + 1)
    subsets = (subset for count in counts for subset in itertools.combinations(graph.may_be_zero, count))
    # The case with more zeros comes first, since the first that matches is used.
    for subset in reversed(list(itertools.islice(subsets, _MOST_EMPTY_CASES))):
        if case := _with_fixed(graph, dict.fromkeys(subset, 0)):
            yield case


def single_step(graph: Graph) -> Graph | None:
    """A model with state and one dynamic size is a decoder of some kind, and mostly runs with that size at 1."""
    symbols = {atom for value in graph.inputs for size in value.shape for atom in symbolic.atoms(size)}
    if not graph.updates or len(graph.symbols) != 1 or symbols != set(graph.symbols):
        return None
    (length,) = graph.symbols
    return _with_fixed(graph, {length: 1}) if length.low <= 1 < length.high else None
