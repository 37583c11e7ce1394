"""Finds when each tensor is computed: in which loops, and under which conditions on sizes from data."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from vkdelegate.compiler.ir.expressions import Tensor, loads, walk
from vkdelegate.compiler.ir.loops import Loop, SlotContents
from vkdelegate.compiler.ir.primitives import topological_order
from vkdelegate.compiler.ops.lowering import Lowered
from vkdelegate.serialization.symbolic import Dim, Symbol, is_size, symbols_in


@dataclass(frozen=True)
class Scope:
    loops: tuple[Loop, ...] = ()  # outermost first
    conditions: frozenset[Dim] = frozenset()  # its kernel does nothing unless all are at least 0


ALWAYS = Scope()


def _own_symbols(tensor: Tensor) -> frozenset[Symbol]:
    shapes = (tensor.shape, *(operand.shape for operand in tensor.operands.values()))
    dims = (*(size for shape in shapes for size in shape), *(dim for node in walk(*tensor.bodies) for dim in node.dims))
    steps = (tensor.loop.steps,) if isinstance(tensor, SlotContents) else ()
    return symbols_in(*dims, *steps, *_slot_numbers(tensor))


def _slot_numbers(*tensors: Tensor) -> list[Dim]:
    return [tensor.slot.number for tensor in tensors if tensor.slot]


class Scopes:
    """A tensor is in every loop whose counter it depends on, and under every condition that all its readers ask for.

    So what does not change in a loop is computed before it, and what serves one branch is skipped with it.
    """

    def __init__(self, lowered: Lowered) -> None:
        self.order, self.measures = lowered.order, lowered.measures
        self._margins = lowered.margins_on_device
        self._scopes: dict[Tensor, Scope] = {}
        self._checks: dict[Loop, list[Tensor]] = defaultdict(list)
        ends = (tensor for tensor in self.order if isinstance(tensor, SlotContents) and tensor.is_final)
        self._loops = {end.loop.counter: end.loop for end in ends}
        self._is_trivial = not self.measures and not any(isinstance(tensor, SlotContents) for tensor in self.order)
        if self._is_trivial:
            return

        self._symbols = {tensor: _own_symbols(tensor) for tensor in self.order}
        counters = self._find_counters(topological_order(lowered.results, inputs_of=self._dependencies))
        # A check in a loop is part of it, and goes if nothing uses that loop.
        roots = [tensor for tensor in lowered.results if not counters[tensor]]
        loops = self._nest(counters)
        for check in (check for check in lowered.checks if loops[check]):
            self._checks[loops[check][-1]].append(check)
        self._find_conditions(topological_order(roots, inputs_of=self._dependencies), roots, loops)

        def awaited(tensor: Tensor) -> list[Tensor]:
            return [*self._dependencies(tensor), *self._definitions(symbols_in(*self[tensor].conditions))]

        self.order = topological_order((*lowered.inputs, *lowered.states, *roots), inputs_of=awaited)

    def __getitem__(self, tensor: Tensor) -> Scope:
        return self._scopes.get(tensor, ALWAYS)

    def is_always_computed(self, tensor: Tensor) -> bool:
        return self._is_trivial or self._scopes.get(tensor) == ALWAYS

    def of_stage(self, tensor: Tensor, closed: Tensor) -> tuple[Scope, tuple[Tensor, ...]]:
        """The scope of the kernel that computes `closed`, and what it has to wait for beside its operands."""
        if self._is_trivial:
            return ALWAYS, ()
        scope = self[tensor]
        laid_out = (size for source in closed.inputs for size in source.shape)
        used = _own_symbols(closed) | symbols_in(*laid_out, *_slot_numbers(*closed.inputs))
        # A size that breaks a condition fails the run, but must not take a kernel outside its buffers before that.
        conditions = scope.conditions.union(margin for margin in self._margins if symbols_in(margin) <= used)
        awaited = (*self._definitions(used | symbols_in(*conditions)), *self._checks_before(tensor))
        return Scope(scope.loops, conditions), awaited

    def _definitions(self, symbols: Iterable[Symbol]) -> list[Tensor]:
        return [self.measures[symbol] for symbol in sorted(symbols, key=repr) if symbol in self.measures]

    def _checks_before(self, tensor: Tensor) -> list[Tensor]:
        return self._checks[tensor.loop] if isinstance(tensor, SlotContents) and tensor.is_final else []

    def _dependencies(self, tensor: Tensor) -> list[Tensor]:
        return [*tensor.inputs, *self._definitions(self._symbols[tensor]), *self._checks_before(tensor)]

    def _find_counters(self, order: Iterable[Tensor]) -> dict[Tensor, frozenset[Symbol]]:
        counters: dict[Tensor, frozenset[Symbol]] = {}
        every = {tensor.loop.counter for tensor in self.order if isinstance(tensor, SlotContents)} | set(self._loops)
        for tensor in order:
            found = (self._symbols[tensor] & every).union(*map(counters.__getitem__, self._dependencies(tensor)))
            if isinstance(tensor, SlotContents):
                found = found - {tensor.loop.counter} if tensor.is_final else found | {tensor.loop.counter}
            counters[tensor] = found
        return counters

    def _nest(self, counters: dict[Tensor, frozenset[Symbol]]) -> dict[Tensor, tuple[Loop, ...]]:
        """An inner loop ends before the one that it is in."""
        ends = [tensor for tensor in counters if isinstance(tensor, SlotContents) and tensor.is_final]
        chains: dict[Symbol, tuple[Loop, ...]] = {}

        def chain_of(tensor: Tensor) -> tuple[Loop, ...]:
            return max((chains.get(counter, ()) for counter in counters[tensor]), key=len, default=())

        for end in reversed(ends):
            chains[end.loop.counter] = (*chain_of(end), end.loop)
        loops = {tensor: chain_of(tensor) for tensor in counters}
        # An initial value is overwritten, so it is stored again each time that its loop begins.
        for end in ends:
            loops.update({x: loops[end] for x in end.inputs if x.slot and end.loop.counter not in counters[x]})
        return loops

    def _find_conditions(self, order: list[Tensor], roots: list[Tensor], loops: dict[Tensor, tuple[Loop, ...]]) -> None:
        asked: dict[Tensor, frozenset[Dim]] = dict.fromkeys(roots, frozenset())

        def ask(tensor: Tensor, conditions: frozenset[Dim]) -> None:
            asked[tensor] = asked.get(tensor, conditions) & conditions

        def is_known_in(condition: Dim, own_loops: tuple[Loop, ...]) -> bool:
            symbols = symbols_in(condition)
            needed = [loops[x] for x in self._definitions(symbols)] + [(self._loops[s],) for s in symbols & counters]
            return all(set(chain) <= set(own_loops) for chain in needed)

        counters = self._loops.keys()
        for tensor in reversed(order):
            # The executor counts to a bound where only the device knows how many steps there are.
            steps_left = (loop.steps - 1 - loop.counter.expr for loop in loops[tensor] if self._is_measured(loop.steps))
            conditions = frozenset(x for x in (*asked[tensor], *steps_left) if is_known_in(x, loops[tensor]))
            self._scopes[tensor] = Scope(loops[tensor], conditions)
            for load in loads(*tensor.bodies):
                ask(load.tensor, conditions.union(x for x in load.mask if is_size(x) and self._is_measured(x)))
            for awaited in (*self._definitions(self._symbols[tensor]), *self._checks_before(tensor)):
                ask(awaited, conditions)

    def _is_measured(self, size: Dim) -> bool:
        return not self.measures.keys().isdisjoint(symbols_in(size))
