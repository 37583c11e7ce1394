"""Shows what each layer of a program is given, on samples of the program's inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from vkdelegate.backend.calibration import Sample
from vkdelegate.backend.examples import user_placeholders
from vkdelegate.backend.layers import Kind, Layer
from vkdelegate.backend.rounding import Inputs
from vkdelegate.serialization.errors import InputError

_aten = torch.ops.aten
_WEIGHT_STEPS = (_aten.to.dtype, _aten.transpose.int, torch.ops.torchao.dequantize_affine.default)


class Rehearsal:
    """Runs a program on all samples together, from one layer to the next, so that it runs only once.

    Each sample goes through twice: with the weights that have been rounded so far, and with the exact ones.
    """

    def __init__(self, program: ExportedProgram, samples: Sequence[Sample]) -> None:
        self._program, self._count = program, len(samples)
        self._interpreter = fx.Interpreter(program.graph_module, garbage_collect_values=False)
        inputs, runs = user_placeholders(program), [*samples, *samples]
        self._values = {node: [_own(run[number]) for run in runs] for number, node in enumerate(inputs)}
        self._last = program.graph.find_nodes(op="placeholder")[-1]
        self._done: set[fx.Node] = set()

    def inputs_of(self, layer: Layer) -> list[Inputs]:
        """For each of the layer's matrices."""
        self._run_up_to(layer.node)
        given = self._argument(layer, layer.signature.input)
        if not all(x.isfinite().all() for x in given):
            raise InputError(f"on the calibration's samples, the input of {layer.node.name} is not finite")
        rounded, exact = given[: self._count], given[self._count :]
        if layer.kind is Kind.LINEAR:
            # Where tokens are routed, the two runs may give a layer different ones.
            is_paired = [x.shape for x in rounded] == [x.shape for x in exact]
            return [Inputs(rounded, exact if is_paired else None)]
        if (ends := layer.signature.group_ends) is not None:
            rounded = [x.tensor_split(own.tolist())[:-1] for x, own in zip(rounded, self._argument(layer, ends))]
        return [Inputs(parts, None) for parts in zip(*rounded)]

    def run_rounded(self, layer: Layer, rows: torch.Tensor) -> None:
        self._run_up_to(layer.node)
        weight = rows.mT if layer.signature.is_transposed else rows
        self._run(layer.node, {layer.weight_nodes[0]: weight})

    def _run_up_to(self, node: fx.Node) -> None:
        while self._last.next is not node:
            self._run(self._last.next, {})

    def _argument(self, layer: Layer, position: int) -> list[Any]:
        node = layer.node.args[position]
        assert isinstance(node, fx.Node)
        return self._value(node)

    def _value(self, node: fx.Node) -> list[Any]:
        """One for each run. They all have the same parameters, and each has its own copy of a buffer."""
        if node not in self._values:
            program = self._program
            target = next(spec.target for spec in program.graph_signature.input_specs if spec.arg.name == node.name)
            stored = {**program.state_dict, **program.constants}[str(target)]
            is_shared = node.name in program.graph_signature.inputs_to_parameters
            self._values[node] = [stored if is_shared else _own(stored) for _ in range(2 * self._count)]
        return self._values[node]

    def _run(self, node: fx.Node, rounded: dict[fx.Node, torch.Tensor]) -> None:
        arguments, runs = {source: self._value(source) for source in node.all_input_nodes}, range(2 * self._count)

        def result(run: int) -> Any:
            exact = {source: values[run] for source, values in arguments.items()}
            self._interpreter.env = exact | rounded if run < self._count else exact
            return self._interpreter.run_node(node)

        is_shared = node.target in _WEIGHT_STEPS and all(values[0] is values[-1] for values in arguments.values())
        try:
            self._values[node] = [result(0)] * len(runs) if is_shared else list(map(result, runs))
        except Exception as error:  # an operator may raise anything
            raise InputError(f"the model fails on the calibration's samples, in {node.name}: {error}") from error
        self._last = node
        self._done.add(node)
        self._values = {held: values for held, values in self._values.items() if not self._done.issuperset(held.users)}


def _own(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
