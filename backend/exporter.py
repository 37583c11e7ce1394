"""From a model to a .pte in one call."""

import logging
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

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
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from vkdelegate.backend.anchor import ANCHOR
from vkdelegate.backend.calibration import Calibration, samples_of, sole_method
from vkdelegate.backend.edge_sizes import try_edge_sizes
from vkdelegate.backend.editing import editable_copy
from vkdelegate.backend.examples import separate_examples, user_placeholders
from vkdelegate.backend.interface import flatten_unwritable_structure, interface_of, note_parameters
from vkdelegate.backend.methods import name_shared_buffers_alike
from vkdelegate.backend.partitioning import BasePartitioner
from vkdelegate.backend.progress import SlowExportPrinter, counted, report, reporting_to
from vkdelegate.backend.quantizer import check_recipe, quantize_program
from vkdelegate.backend.retracing import retracing
from vkdelegate.backend.settings import TargetNames, make_settings
from vkdelegate.backend.sizes import Sizes
from vkdelegate.backend.stand_ins import tracing_stand_ins, writing_stand_ins
from vkdelegate.backend.typical_shapes import TypicalShapes
from vkdelegate.backend.weights import release_weights
from vkdelegate.serialization.errors import ExportError, InputError, UnsupportedError, VkDelegateError
from vkdelegate.serialization.files import atomic_write, destination_problem
from vkdelegate.serialization.graph import Precision, Recipe, StorageKind
from vkdelegate.serialization.interface import interface_appendix
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.shaders.discovery import Compiler
from vkdelegate.shaders.toolchain import Progress

_log = logging.getLogger("vkdelegate")
Programs: TypeAlias = ExportedProgram | Mapping[str, ExportedProgram]

_ON_DECIDING_BY_DATA = (
    "it decides in Python by a tensor's data. Write that with torch.cond or while_loop. If it always goes one way, say "
    "so beforehand, as in `torch._check(kept.shape[0] > 0)`, which each run checks.\n\n"
)


def export(
    model: torch.nn.Module | Programs,
    example_args: tuple[Any, ...] | str | os.PathLike[str] | None = None,
    path: str | os.PathLike[str] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    precision: Precision = "fp32",
    dynamic_shapes: Any = None,
    quantize: Recipe | None = None,
    calibrate: Calibration | None = None,
    fp32_modules: Iterable[type | str] = (),
    targets: TargetNames | None = (),
    storage: StorageKind = "buffer",
    compiler: Compiler = None,
    typical_shapes: TypicalShapes = (),
    progress: Progress | None = None,
) -> None:
    """Trace `model` on `example_args` and `kwargs`, and write it to `path`. `model` itself is not changed.

    It may also be an ExportedProgram, or a dict of them by method name. Those need no examples: `export(model, path)`.
    `dynamic_shapes` is that of `torch.export.export`; each dynamic dimension needs an upper bound.
    `quantize` is "int8", "int4", "int4-mixed" or "8da4w", for the linear layers, experts and embeddings.
    `calibrate` makes 4 bits more accurate. It is samples of the inputs, or a text file for a Hugging Face model.
    `progress` is called with a stage, and how much of it is done out of how much. By default a long export prints them.
    The other arguments are those of `VulkanPartitioner`.
    """
    if path is None and isinstance(example_args, str | os.PathLike):
        example_args, path = None, example_args
    if path is None:
        raise InputError("export needs the path of the file to write")
    partitioner = BasePartitioner(make_settings(precision, storage, targets, compiler, fp32_modules, typical_shapes))
    check_destination(Path(path))
    check_recipe(quantize, is_calibrated=calibrate is not None)
    with reporting_to(progress or SlowExportPrinter()):
        programs = _traced_methods(model, example_args, kwargs, dynamic_shapes)
        if quantize and calibrate is not None:
            program = sole_method(programs)
            quantize_program(program, quantize, samples_of(calibrate, program, model))
        elif quantize:
            _quantize(list(programs.values()), quantize)
        write_program(programs, Path(path), partitioner)


def check_destination(path: Path, *sources: str) -> None:
    if problem := destination_problem(path, sources):
        raise ExportError(problem)


def capture(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    report("Tracing the model")
    try:
        with torch.no_grad(), tracing_stand_ins():
            arguments = (args,) if isinstance(args, torch.Tensor) else tuple(args)
            arguments, kwargs, dynamic_shapes = separate_examples(model, arguments, dict(kwargs or {}), dynamic_shapes)
            exported = torch.export.export(model, arguments, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        advice = _ON_DECIDING_BY_DATA if isinstance(error, GuardOnDataDependentSymNode) else ""
        raise ExportError(f"torch.export could not trace the model: {advice}{error}") from error
    note_parameters(exported, model.forward)
    try_edge_sizes(exported, model)
    return exported


def _traced_methods(
    model: torch.nn.Module | Programs, args: Any, kwargs: Any, dynamic_shapes: Any
) -> dict[str, ExportedProgram]:
    if not isinstance(model, ExportedProgram | Mapping):
        if isinstance(args, Mapping):
            raise InputError("example_args must be a tuple. Give inputs by name as `kwargs=`")
        return {"forward": capture(model, () if args is None else args, kwargs, dynamic_shapes)}
    programs = _by_method(model)
    if not programs or not all(isinstance(x, ExportedProgram) and isinstance(n, str) for n, x in programs.items()):
        raise InputError("several methods must be a dict from each name to a result of `torch.export.export`")
    if dynamic_shapes is not None:
        raise InputError("an ExportedProgram has its shapes already. Give dynamic_shapes to `torch.export.export`")
    return {name: editable_copy(program) for name, program in programs.items()}


def _quantize(programs: Sequence[ExportedProgram], recipe: Recipe) -> None:
    """A method without layers, such as one that clears a cache, is no mistake if another has some."""
    refusals = []
    for program in counted("Quantizing", programs):
        try:
            quantize_program(program, recipe)
        except ExportError as error:
            refusals.append(error)
    if len(refusals) == len(programs):
        raise refusals[0]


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


def _by_method(exported: Programs) -> dict[str, ExportedProgram]:
    return dict(exported) if isinstance(exported, Mapping) else {"forward": exported}


@retracing()
def lower_program(exported: Programs, partitioner: BasePartitioner) -> ExecutorchProgramManager:
    programs = _by_method(exported)
    try:
        # The edge dialect's checks refuse dtypes and operators that the CPU kernels lack but the GPU has.
        # Its dim orders fail on some permuted intermediates, and only matter for inputs that are not contiguous.
        inputs = [x.meta.get("val") for each in programs.values() for x in each.graph.find_nodes(op="placeholder")]
        is_contiguous = all(x.is_contiguous() for x in inputs if isinstance(x, torch.Tensor))
        config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=is_contiguous)
        report("Decomposing operators")
        edge = to_edge_transform_and_lower(programs, partitioner=[partitioner], compile_config=config)
        report("Writing the file")
        lowered = [edge.exported_program(name) for name in programs]
        for each in lowered:
            flatten_unwritable_structure(each)
        # Without this pass, a mutated buffer that stays on the CPU starts as uninitialized memory.
        buffers = [name for each in lowered for name in each.graph_signature.inputs_to_buffers]
        passes = [InitializedMutableBufferPass([name for name in buffers if ANCHOR not in name])]
        with warnings.catch_warnings(), writing_stand_ins():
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
    exported: Programs, path: Path, partitioner: BasePartitioner, appendix: Mapping[str, bytes] | None = None
) -> None:
    """It may change the programs."""
    programs = _by_method(exported)
    for traced in programs.values():
        _refuse_unbounded_inputs(traced)
    name_shared_buffers_alike(programs)
    interfaces = interface_appendix({name: interface_of(traced) for name, traced in programs.items()})
    program = lower_program(programs, partitioner)
    try:
        with atomic_write(path) as file:
            program.write_to_file(file)
            file.flush()
            foreign, ending = _read_back(file.name, {**interfaces, **(appendix or {})})
            _check_cpu_kernels(foreign, partitioner)
            if foreign:
                _log.warning("The file will need ExecuTorch and a C++ compiler to run, for %s", ", ".join(foreign))
            file.write(ending)
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error.strerror}") from error
    finally:
        release_weights(program)
