"""Divides a graph's sizes into cases, each of which gets a plan. The first case that fits a run's inputs serves it."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from vkdelegate.compiler.ir.primitives import Threshold
from vkdelegate.compiler.kernels.matmul_tiling import has_matrix_units
from vkdelegate.compiler.ops.lowering import Lowered, lower
from vkdelegate.compiler.passes.folded_norms import with_gains_in_weights
from vkdelegate.compiler.passes.sizes import Sample, SizeRange
from vkdelegate.compiler.passes.specializing import thresholds
from vkdelegate.compiler.passes.winograd import with_winograd
from vkdelegate.serialization import symbolic
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import Graph
from vkdelegate.serialization.plan import Case, Parameter
from vkdelegate.serialization.substitution import substituted
from vkdelegate.serialization.symbolic import Atom, Dim, Symbol, atoms, evaluate, symbols_in, upper
from vkdelegate.serialization.target import Target

_MOST_EMPTY_CASES = 15  # every combination of four sizes
_MOST_RANGES = 8
_MOST_SAMPLES = 600
_STEPS_IN_AN_OCTAVE = (4, 2, 1)


@dataclass(frozen=True)
class SizeCase:
    graph: Graph  # with its symbols narrowed to the case, or replaced by numbers
    sizes: SizeRange
    is_named: bool = False
    lowered: Lowered | None = None  # the graph, if finding the cases has lowered it already

    @property
    def header(self) -> Case:
        inputs = tuple(Parameter(value.name, value.dtype, value.shape, value.equals) for value in self.graph.inputs)
        return Case(self.graph.symbols, inputs, self.sizes.guard, self.is_named)


def prepared(graph: Graph, target: Target) -> Graph:
    """With the layout of its weights settled, since every case shares them."""
    return with_gains_in_weights(graph, target) if has_matrix_units(target) else with_winograd(graph)


def whole_range(graph: Graph, target: Target) -> SizeCase:
    """One case for all sizes."""
    return SizeCase(prepared(graph, target), SizeRange(tuple(_samples(graph))))


def cases_of(graph: Graph, target: Target) -> list[SizeCase]:
    """The last is right for every size, and fastest for the largest."""
    graph = prepared(graph, target)
    if not graph.symbols:
        return [SizeCase(graph, SizeRange())]
    named: list[Sample] = [dict(sizes.items()) for sizes in graph.named_sizes]
    fixed = filter(None, (_with_sizes(graph, sizes) for sizes in named))
    exact = [SizeCase(own, SizeRange(tuple(_samples(own))), is_named=True) for own in fixed]
    samples = _samples(graph)
    return [*_empty_cases(graph), *exact, *_ranges(graph, target, [s for s in samples if s not in named] or samples)]


def _with_sizes(graph: Graph, sizes: Mapping[Atom, Dim]) -> Graph | None:
    """None if the model rules these sizes out."""
    changed = substituted(graph, new_size=lambda size: symbolic.replace(size, sizes.get))
    lengths = (size for value in changed.values for size in value.shape)
    if any(upper(size) < 0 for size in (*lengths, *(condition.margin for condition in changed.conditions))):
        return None
    symbols = (atom for symbol in graph.symbols for atom in atoms(sizes.get(symbol, symbol.expr)))
    return replace(changed, symbols=tuple(x for x in symbols if isinstance(x, Symbol)), may_be_zero=(), named_sizes=())


def _empty_cases(graph: Graph) -> Iterator[SizeCase]:
    """Kernels for a dynamic size count on one element or more, while lowering knows what to do with none."""
    counts = range(1, len(graph.may_be_zero) + 1)
    subsets = (subset for count in counts for subset in itertools.combinations(graph.may_be_zero, count))
    for subset in itertools.islice(subsets, _MOST_EMPTY_CASES):
        if empty := _with_sizes(graph, dict.fromkeys(subset, 0)):
            try:
                lower(empty)
            except UnsupportedError:  # such as the first of no elements, which PyTorch refuses too
                continue
            yield SizeCase(empty, SizeRange())


def _ladder(symbol: Symbol, steps: int) -> list[int]:
    """Sizes from the symbol's lower bound to its upper, with `steps` of them in each doubling."""
    rungs = {(steps + step << power) // steps for power in range(symbol.high.bit_length()) for step in range(steps)}
    return sorted({size for size in (*rungs, symbol.low, symbol.high) if symbol.low <= size <= symbol.high})


def _samples(graph: Graph) -> list[Sample]:
    """The sizes at which kernels are ranked, the largest last."""
    symbols = graph.shaping_symbols
    for steps in _STEPS_IN_AN_OCTAVE:
        ladders = [_ladder(symbol, steps) for symbol in symbols]
        if math.prod(map(len, ladders)) <= _MOST_SAMPLES:
            return [dict(zip(symbols, sizes)) for sizes in itertools.product(*ladders)]
    # With so many symbols, they only grow together.
    rungs = range(max(map(len, ladders)))
    return [{symbol: own[min(rung, len(own) - 1)] for symbol, own in zip(symbols, ladders)} for rung in rungs]


def _ranges(graph: Graph, target: Target, samples: Sequence[Sample]) -> Iterator[SizeCase]:
    """One for each set of thresholds that some sample is within."""
    lowered = lower(graph)
    found = dict.fromkeys(item for tensor in lowered.order for item in thresholds(tensor, target))
    crossed = [item for item in found if item.limit < upper(item.size) and symbols_in(item.size) <= graph.given_symbols]
    groups: dict[tuple[Threshold, ...], list[Sample]] = {}
    for sample in samples:
        groups.setdefault(tuple(x for x in crossed if evaluate(x.size, sample) <= x.limit), []).append(sample)
    largest = groups.pop((), None) or samples[-1:]
    for within in sorted(groups, key=len, reverse=True)[-_MOST_RANGES:]:
        if case := _narrowed(graph, within, groups[within]):
            yield case
    yield SizeCase(graph, SizeRange(tuple(largest)), lowered=lowered)


def _narrowed(graph: Graph, within: Sequence[Threshold], samples: Sequence[Sample]) -> SizeCase | None:
    lowest: dict[Atom, int] = {symbol: symbol.low for symbol in graph.symbols}

    def narrowed(symbol: Symbol) -> Dim:
        def is_beyond(size: int) -> bool:
            return any(evaluate(item.size, {**lowest, symbol: size}) > item.limit for item in within)

        count = bisect.bisect(range(symbol.low, symbol.high + 1), False, key=is_beyond)
        return symbol.low if count <= 1 else Symbol(symbol.name, symbol.low, symbol.low + count - 1).expr

    sizes: dict[Atom, Dim] = {symbol: narrowed(symbol) for symbol in graph.symbols}
    ceilings: dict[Dim, int] = {}
    for size, limit in sorted(within, key=lambda item: -item.limit):
        ceilings[symbolic.replace(size, sizes.get)] = limit
    renamed = tuple({new: size for old, size in sample.items() for new in atoms(sizes[old])} for sample in samples)
    narrow = _with_sizes(graph, sizes)
    return SizeCase(narrow, SizeRange(renamed, ceilings)) if narrow else None
