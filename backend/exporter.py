"""From a model to a .pte in one call."""

import logging
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from executorch.exir import (
    EdgeCompileConfig,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
    to_edge_transform_and_lower,
)
from executorch.exir.memory_planning import get_node_tensor_specs
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.exir.tensor import TensorSpec
from torch import fx
from torch.export import ExportedProgram

from vkdelegate.backend.anchor import ANCHOR
from vkdelegate.backend.edge_sizes import try_edge_sizes
from vkdelegate.backend.examples import separate_examples, user_placeholders
from vkdelegate.backend.partitioning import BasePartitioner
from vkdelegate.backend.quantizer import Recipe, check_recipe, quantize_program
from vkdelegate.backend.retracing import without_cpu_libraries
from vkdelegate.backend.settings import TargetNames, make_settings
from vkdelegate.backend.sizes import Sizes
from vkdelegate.backend.typical_shapes import TypicalShapes
from vkdelegate.serialization.errors import ExportError, UnsupportedError, VkDelegateError
from vkdelegate.serialization.files import atomic_write, destination_problem
from vkdelegate.serialization.graph import Precision, StorageKind
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.shaders.discovery import Compiler

_log = logging.getLogger("vkdelegate")


def export(
    model: torch.nn.Module,
    example_args: tuple[Any, ...],
    path: str | os.PathLike[str],
    *,
    precision: Precision = "fp32",
    dynamic_shapes: Any = None,
    quantize: Recipe | None = None,
    fp32_modules: Iterable[type | str] = (),
    targets: TargetNames | None = (),
    storage: StorageKind = "buffer",
    compiler: Compiler = None,
    typical_shapes: TypicalShapes = (),
) -> None:
    """Trace `model` on `example_args`, and write it to `path`.

    `dynamic_shapes` is that of `torch.export.export`; each dynamic dimension needs an upper bound.
    `quantize` is "int8", "int4" or "8da4w", for the linear and embedding layers. `model` itself is not changed.
    The other arguments are those of `VulkanPartitioner`.
    """
    partitioner = BasePartitioner(make_settings(precision, storage, targets, compiler, fp32_modules, typical_shapes))
    check_destination(Path(path))
    check_recipe(quantize)
    exported = capture(model, example_args, None, dynamic_shapes)
    if quantize:
        quantize_program(exported, quantize)
    write_program(exported, Path(path), partitioner)


def check_destination(path: Path, *sources: str) -> None:
    if problem := destination_problem(path, sources):
        raise ExportError(problem)


def capture(model: torch.nn.Module, args: Any, kwargs: dict[str, Any] | None, dynamic_shapes: Any) -> ExportedProgram:
    try:
        with torch.no_grad():
            arguments = (args,) if isinstance(args, torch.Tensor) else tuple(args)
            arguments, kwargs, dynamic_shapes = separate_examples(model, arguments, kwargs, dynamic_shapes)
            exported = torch.export.export(model, arguments, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise ExportError(f"torch.export could not trace the model: {error}") from error
    try_edge_sizes(exported, model)
    return exported


def _refuse_unbounded_inputs(exported: ExportedProgram) -> None:
    """ExecuTorch would take the example's size for the bound."""
    for node in user_placeholders(exported):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            try:
                Sizes().dimension(size)
            except UnsupportedError as error:
                raise ExportError(f"axis {axis} of the input '{node.name}' cannot be exported: {error}") from error


class _MemoryPlanning(MemoryPlanningPass):
    """ExecuTorch's own check fails on a method that returns only numbers, but passes one that returns a constant."""

    def run(self, graph_module: fx.GraphModule, graph_signature: Any = None) -> Any:
        output = graph_module.graph.output_node()
        if not get_node_tensor_specs(output):
            output.meta["spec"] = [TensorSpec.from_tensor(torch.empty(0), const=True)]
        return super().run(graph_module, graph_signature)


@without_cpu_libraries()
def lower_program(exported: ExportedProgram, partitioner: BasePartitioner) -> ExecutorchProgramManager:
    try:
        # The edge dialect's checks refuse dtypes and operators that the CPU kernels lack but the GPU has.
        # Its dim orders fail on some permuted intermediates, and only matter for inputs that are not contiguous.
        inputs = [node.meta.get("val") for node in exported.graph.nodes if node.op == "placeholder"]
        is_contiguous = all(x.is_contiguous() for x in inputs if isinstance(x, torch.Tensor))
        config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=is_contiguous)
        edge = to_edge_transform_and_lower(exported, partitioner=[partitioner], compile_config=config)
        # Without this pass, a mutated buffer that stays on the CPU starts as uninitialized memory.
        buffers = edge.exported_program().graph_signature.inputs_to_buffers
        passes = [InitializedMutableBufferPass([name for name in buffers if ANCHOR not in name])]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Mutation on a buffer")
            return edge.to_executorch(ExecutorchBackendConfig(passes=passes, memory_planning_pass=_MemoryPlanning()))
    except VkDelegateError:
        raise
    except Exception as error:
        raise ExportError(f"ExecuTorch could not lower the model: {error}") from error


def _check_cpu_kernels(foreign: Iterable[str], partitioner: BasePartitioner) -> None:
    """A file that could not load is not written. Operators of other libraries may have kernels where it runs."""
    needed = {name for name in foreign if name.startswith("aten::")}
    if not needed:
        return
    from executorch.runtime import Runtime

    available = set(Runtime.get().operator_registry.operator_names)
    reasons = {node.op.split(".")[1]: node.reason for node in partitioner.cpu_nodes if "." in node.op}
    if any("_to_copy" in node.op and "complex" in node.reason for node in partitioner.cpu_nodes):
        available.discard("aten::_to_copy.out")  # that kernel casts only real numbers
    if missing := sorted(needed - available):
        names = (name.removeprefix("aten::").partition(".")[0] for name in missing)
        listed = "; ".join(f"{name} ({reasons[name]})" if name in reasons else name for name in names)
        raise ExportError(
            f"these operators stay on the CPU, and ExecuTorch has no kernel for them: {listed}. "
            "Write them with other operators, or move them out of the model"
        )


def _read_back(path: str, appendix: Mapping[str, bytes]) -> tuple[list[str], bytes]:
    """What the file leaves to ExecuTorch, and the bytes to end it with. It is no longer mapped afterwards."""
    written = ProgramFile(path)
    foreign = dict.fromkeys(name for method in written.methods.values() for name in method.foreign)
    return list(foreign), bytes(written.with_appendix(appendix)[-1])


def write_program(
    exported: ExportedProgram, path: Path, partitioner: BasePartitioner, appendix: Mapping[str, bytes] | None = None
) -> None:
    _refuse_unbounded_inputs(exported)
    program = lower_program(exported, partitioner)
    try:
        with atomic_write(path) as file:
            program.write_to_file(file)
            file.flush()
            foreign, ending = _read_back(file.name, appendix or {})
            _check_cpu_kernels(foreign, partitioner)
            if foreign:
                _log.warning("The file will need ExecuTorch and a C++ compiler to run, for %s", ", ".join(foreign))
            file.write(ending)
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error.strerror}") from error
