"""Finds the first node at which Vulkan parts from PyTorch. Importing it imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from vkdelegate.backend.control_flow.interpreter import LoopInterpreter
from vkdelegate.backend.direct import decompose, direct_graph
from vkdelegate.backend.partitioning import BasePartitioner
from vkdelegate.backend.settings import Settings
from vkdelegate.backend.translator import dtype_name
from vkdelegate.compiler.planner import Planner
from vkdelegate.runtime.execution.executable import Array
from vkdelegate.runtime.options import Options
from vkdelegate.serialization.dtypes import FLOATS, HALF_MAX
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.graph import Graph, Node, Value
from vkdelegate.serialization.plan import Parameter
from vkdelegate.tools.tensors import to_array
from vkdelegate.tools.workbench import distance, open_bench

_LAYER_NORM = "aten.native_layer_norm.default"


@dataclass(frozen=True)
class Finding:
    node: str
    operator: str
    module: str
    problem: str
    advice: str


@dataclass(frozen=True)
class Verdict:
    device: str
    errors: list[float]  # of each output
    on_cpu: list[str]
    finding: Finding | None


class _Recorder(LoopInterpreter):
    """Keeps every result, under the name that the graph gives it."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__(program.graph_module)
        self.results: dict[str, Any] = {}

    def run_node(self, node: fx.Node) -> Any:
        if (result := super().run_node(node)) is not None:
            self.results[node.name] = result
        if isinstance(result, list | tuple):
            self.results.update({f"{node.name}.{number}": item for number, item in enumerate(result)})
        return result


def user_inputs(program: ExportedProgram) -> list[Parameter]:
    """Only their names, dtypes and ranks mean anything."""
    specs = zip(program.graph_signature.input_specs, program.graph.nodes)
    examples = {node.name: node.meta.get("val") for spec, node in specs if spec.kind == InputKind.USER_INPUT}
    return [
        Parameter(name, dtype_name(x.dtype), (0,) * x.dim(), None)
        if torch.is_tensor(x)
        else Parameter(name, "float64" if isinstance(x, float) else "int64", (), None)
        for name, x in examples.items()
    ]


def _reference(program: ExportedProgram, inputs: Sequence[Any]) -> dict[str, Any]:
    recorder, given, tensors = _Recorder(program), iter(inputs), {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs
    try:
        with torch.no_grad():
            recorder.run(*(next(given) if s.kind == InputKind.USER_INPUT else tensors[str(s.target)] for s in specs))
    except Exception as error:
        raise InputError(f"PyTorch cannot run the program on these inputs: {error}") from error
    return recorder.results


def _has_nan(array: Array) -> bool:
    return array.dtype.name in FLOATS and bool(np.isnan(array).any())


def _peak(array: Array) -> float:
    return (
        float(np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=0)) if array.dtype.name in FLOATS else 0
    )


def verify(
    program: ExportedProgram, inputs: Sequence[Any], settings: Settings, options: Options, tolerance: float
) -> Verdict:
    """Operators that stay on the CPU get PyTorch's results."""
    program, partitioner = decompose(program), BasePartitioner(settings)
    on_cpu = [node for node in program.graph.nodes if node.op == "call_function" and partitioner.refusal(node)]
    direct, reference = direct_graph(program, settings, set(on_cpu)), _reference(program, inputs)
    graph, arrays = direct.graph, [to_array(reference[value.name]) for value in direct.graph.inputs]
    with open_bench(direct.weights.__getitem__, options) as bench:
        # A value that only a CPU operator reads is an output too.
        for_cpu = {source.name for node in on_cpu for source in node.all_input_nodes}
        handed_over = [value for node in graph.nodes for value in node.results if value.name in for_cpu]
        outputs = [*graph.outputs, *handed_over, *(new for state, new in graph.updates if new is not state)]
        graph = replace(graph, outputs=tuple(outputs))
        case = bench.case_for(graph, arrays)
        results = bench.executable(Planner(case, bench.target)).run(arrays)
        errors = [distance(result, to_array(reference[value.name])) for value, result in zip(outputs, results)]
        finding = None
        if max(errors, default=0) > tolerance or any(map(_has_nan, results)):
            bench.session.weights.state.reset()
            used = {value.name for value in _used_results(graph)}
            planner = Planner(case, bench.target, [value for value in case.graph.values if value.name in used])
            named = dict(zip((value.name for value, _ in planner.outputs), bench.executable(planner).run(arrays)))
            tapped = {value: named[value.name] for value in graph.values if value.name in named}
            finding = _first_finding(graph, tapped, reference, tolerance)
        return Verdict(bench.session.device.adapter.name, errors, [node.name for node in on_cpu], finding)


def _used_results(graph: Graph) -> list[Value]:
    used = {value for node in graph.nodes for value in node.operands}
    return [value for node in graph.nodes for value in node.results if value in used and value not in graph.outputs]


def _first_finding(
    graph: Graph, tapped: dict[Value, Array], reference: dict[str, Any], tolerance: float
) -> Finding | None:
    producers = {value: node for node in graph.nodes for value in node.results if value.name in reference}

    def expected(value: Value) -> Array:
        return to_array(reference[value.name])

    def finding(node: Node, problem: str, advice: str) -> Finding:
        return Finding(node.results[0].name.partition(".")[0], node.op, node.module_path, problem, advice)

    def read_for(value: Value) -> list[Value]:
        """A layer norm may be folded into its reader, which then is the one to round the norm's input."""
        operands = producers[value].operands
        norms = (producers[x] for x in operands if x in producers and producers[x].op == _LAYER_NORM)
        return [*operands, *(norm.operands[0] for norm in norms)]

    def first_beyond_half(value: Value) -> Value:
        sources = (x for x in read_for(value) if x in producers and _peak(expected(x)) > HALF_MAX)
        source = next((x for x in sources if not producers[x].is_single), None)
        return value if source is None else first_beyond_half(source)

    for value in (value for value in producers if value in tapped):
        result, wanted, node = tapped[value], expected(value), producers[value]
        error = distance(result, wanted)
        if error <= tolerance and _has_nan(wanted):
            return finding(node, "a NaN appears, in PyTorch too", "Check the model and its inputs")
        if error <= tolerance:
            continue
        is_half = graph.precision != "fp32"
        if is_half and _peak(expected(origin := first_beyond_half(value))) > HALF_MAX:
            node, problem = producers[origin], f"it reaches {_peak(expected(origin)):.3g}, which overflows half"
        elif _has_nan(result) and not _has_nan(wanted):
            problem = "a NaN appears"
        else:
            problem = f"it differs from PyTorch by {error:.1e}"
        keeping = f"Keep it in single with `--keep-fp32 {node.module_path}`, or `fp32_modules=` at export"
        other = 'Export with precision="fp32"' if is_half else "Its inputs agree, so look at this operator"
        return finding(node, problem, keeping if is_half and node.module_path and not node.is_single else other)
    return None
