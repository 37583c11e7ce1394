"""Runs the passes in order, and assembles their results into a plan."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from vkdelegate.compiler.codegen.images import Images
from vkdelegate.compiler.ir.primitives import Matmul, Pointwise, Tap, Tensor, topological_order
from vkdelegate.compiler.kernels import family_of
from vkdelegate.compiler.kernels.choosing import Chooser, best_guess
from vkdelegate.compiler.kernels.costs import flops, source_nodes, traffic
from vkdelegate.compiler.kernels.family import Job
from vkdelegate.compiler.kernels.rendering import RenderedKernel, render_kernel
from vkdelegate.compiler.ops.lowering import Lowered, lower
from vkdelegate.compiler.passes.folded_norms import is_lossy, with_folded_norms
from vkdelegate.compiler.passes.forwarding import with_forwarded_rows
from vkdelegate.compiler.passes.fusion import Kernel, fuse
from vkdelegate.compiler.passes.inlining import Inliner
from vkdelegate.compiler.passes.precision import HalfPolicy
from vkdelegate.compiler.passes.special_cases import empty_cases, single_step
from vkdelegate.compiler.scheduling.memory import Hazards, schedule
from vkdelegate.compiler.scheduling.placement import Placement, activations
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import MAX_ELEMENTS, Graph, Value
from vkdelegate.serialization.plan import Dispatch, Plan, Port, Shader
from vkdelegate.serialization.symbolic import upper
from vkdelegate.serialization.target import FEATURES, Target
from vkdelegate.shaders.reflection import reflect
from vkdelegate.shaders.toolchain import Progress, Toolchain

_SHRINK = 'Export with precision="fp16" or with smaller shapes'


def compile_plans(
    graph: Graph, target: Target, toolchain: Toolchain, progress: Progress | None = None, choose: Chooser = best_guess
) -> tuple[Plan, ...]:
    """The plans that together serve `graph`; see Plans in plan.fbs."""
    planners = []
    for empty in empty_cases(graph):
        with contextlib.suppress(UnsupportedError):  # such as the first of no elements, which PyTorch refuses too
            planners.append(Planner(empty, target))
    planners += [Planner(item, target) for item in filter(None, (single_step(graph), graph))]
    return tuple(planner.plan(toolchain, progress, choose) for planner in planners)


def _inlined(
    graph: Graph, target: Target, unfolded: frozenset[Value] = frozenset()
) -> tuple[Lowered, list[Tensor], Inliner]:
    """Norms are first folded. One whose input turns out to need single precision then gets its own kernel."""
    lowered = lower(with_folded_norms(graph, target, unfolded))
    order = topological_order((*lowered.inputs, *lowered.states, *lowered.results))
    policy = HalfPolicy(graph.precision, order, (tensor for tensor, node in lowered.origins.items() if node.is_single))
    inliner = Inliner(order, policy, target)
    lossy = {lowered.origins[stage.tensor].results[0] for stage in inliner.stages if is_lossy(stage, inliner.storages)}
    return _inlined(graph, target, unfolded | lossy) if lossy else (lowered, order, inliner)


class Planner:
    """Everything up to the choice of variants is done once, however many plans are made.

    `taps` become further outputs, without changing how anything else is fused or rounded.
    """

    def __init__(self, graph: Graph, target: Target, taps: Sequence[Value] = ()) -> None:
        self.graph, self.target = graph, target
        self.lowered, order, inliner = _inlined(graph, target)
        self.storages = inliner.storages
        self.outputs: list[tuple[Value, Tensor]] = list(zip(graph.outputs, self.lowered.outputs))
        kernels = self._fuse(inliner)
        if taps:
            self._add_taps(taps, inliner, set(order), kernels)
            kernels = self._fuse(inliner)
        self._faults = tuple(dict.fromkeys(fault for kernel in kernels for fault in kernel.faults))
        self.setup_waves = schedule([kernel for kernel in kernels if kernel.root.is_constant])
        self.waves = schedule([kernel for kernel in kernels if not kernel.root.is_constant])

    def _fuse(self, inliner: Inliner) -> list[Kernel]:
        stages = with_forwarded_rows(inliner.stages, self.lowered.states, self.storages, self.target)
        return fuse(stages, self.storages, self.target)

    def _add_taps(
        self, values: Sequence[Value], inliner: Inliner, known: set[Tensor], kernels: Sequence[Kernel]
    ) -> None:
        # What passed from one fused stage to the next was never rounded, so it is shown unrounded.
        written = {write.tensor for kernel in kernels for write in kernel.writes}
        for tensor in (stage.tensor for stage in inliner.stages if stage.tensor not in written):
            self.storages[tensor] = replace(self.storages[tensor], dtype=tensor.dtype)
        for value in (value for value in values if value in self.lowered.tensors):
            tap = Tap(value.shape, value.dtype, (self.lowered.tensors[value].field,), len(self.outputs))
            for tensor in topological_order([tap], skip=known.__contains__):
                inliner.visit(tensor)
                known.add(tensor)
            self.outputs.append((value, tap))

    def jobs(self, waves: Sequence[Sequence[Kernel]]) -> Iterator[Job]:
        """The matmuls of a wave share the device in proportion to their arithmetic."""
        for wave in waves:
            work = {kernel: flops(kernel) for kernel in wave if isinstance(kernel.root.tensor, Matmul)}
            total = sum(work.values())
            for kernel in wave:
                yield Job(kernel, self.storages, self.target, work[kernel] / total if work.get(kernel) else 1.0)

    def label(self, kernel: Kernel) -> str:
        tensor, origins = kernel.root.tensor, self.lowered.origins
        node = next((origins[t] for t in (tensor, *tensor.inputs) if t in origins), None)
        shapes = [tensor.shape] if isinstance(tensor, Pointwise) else [item.shape for item in kernel.root.fields[:2]]
        where = f"{node.op} {node.module_path}".strip() if node else "output"
        return f"{where} {' '.join(str(list(shape)) for shape in shapes)}"

    def plan(self, toolchain: Toolchain, progress: Progress | None = None, choose: Chooser = best_guess) -> Plan:
        graph, target = self.graph, self.target
        images = Images(activations(self.waves) if graph.storage == "texture" else (), self.storages, target)
        jobs = self.jobs((*self.setup_waves, *self.waves))
        rendered = {job.kernel: self._render(job, choose, images) for job in jobs}
        placement = Placement(self.storages, target, len(graph.symbols))
        setup_waves = [[k for k in wave if placement.place_packed(k, rendered[k])] for wave in self.setup_waves]
        placement.place_activations(self.waves, images.layouts)
        distinct = {rendered[k].source: rendered[k] for wave in (*setup_waves, *self.waves) for k in wave}
        numbers = {source: number for number, source in enumerate(distinct)}

        def dispatch(kernel: Kernel, barrier: bool) -> Dispatch:
            shader = rendered[kernel]
            bindings = tuple(map(placement.bound, shader.bound))
            launch = numbers[shader.source], bindings, shader.groups, barrier, shader.work
            nodes = source_nodes(kernel, self.lowered.origins, self.storages)
            operators = "\n".join(dict.fromkeys(node.op for node in nodes))
            modules = "\n".join(dict.fromkeys(node.module_path for node in nodes if node.module_path))
            return Dispatch(
                *launch, self.label(kernel), operators, modules, flops(kernel), traffic(kernel, self.storages)
            )

        def dispatches(waves: Sequence[Sequence[Kernel]]) -> tuple[Dispatch, ...]:
            hazards = Hazards(placement.whole)
            # A wave's barrier goes before its first kernel, whichever of them needs it.
            barriers = [hazards.enter(wave) for wave in waves]
            return tuple(dispatch(k, barrier and k is wave[0]) for wave, barrier in zip(waves, barriers) for k in wave)

        def port(value: Value, tensor: Tensor) -> Port:
            return Port(value.name, value.dtype, value.shape, value.equals, placement.whole(tensor).buffer)

        setup, runs = dispatches(setup_waves), dispatches(self.waves)
        inputs = tuple(map(port, graph.inputs, self.lowered.inputs))
        outputs = tuple(port(*output) for output in self.outputs)
        shaders = tuple(
            Shader(str(kernel.variant), binary, kernel.kinds, target.subgroup_size * ("subgroups" in kernel.features))
            for kernel, binary in zip(distinct.values(), toolchain.compile(list(distinct), progress))
        )
        plan = Plan(
            target,
            graph.symbols,
            tuple(placement.buffers),
            inputs,
            outputs,
            shaders,
            setup,
            runs,
            graph.conditions,
            self._faults,
            changes_state=bool(self.lowered.updates),
        )
        return replace(plan, needs=_measured_needs(plan, target))

    def _render(self, job: Job, choose: Chooser, images: Images) -> RenderedKernel:
        kernel = job.kernel
        touched = (*kernel.reads, *(write.tensor for write in kernel.writes))
        if (largest := max(upper(tensor.numel) for tensor in touched)) > MAX_ELEMENTS:
            raise UnsupportedError(
                f"{self.label(kernel)} uses a tensor of {largest:,} elements, and the limit is {MAX_ELEMENTS:,}. "
                "Export with smaller shapes"
            )
        candidates = family_of(kernel).candidates(job)
        if not candidates:
            raise UnsupportedError(f"no kernel for {self.label(kernel)} fits this device's limits")
        rendered = render_kernel(job, choose(job, candidates), self.graph.symbols, self._faults, images)
        if missing := sorted(rendered.features.difference(self.target.features)):
            needs = " and ".join(f"{FEATURES[feature]} ({feature})" for feature in missing)
            raise UnsupportedError(f"{self.label(kernel)} needs {needs}, which this device lacks")
        if len(rendered.bound) > self.target.max_bindings:
            raise UnsupportedError(
                f"{self.label(kernel)} needs {len(rendered.bound)} bindings of up to {self.target.max_buffer_range:,} "
                f"bytes, and this device has {self.target.max_bindings}. {_SHRINK}"
            )
        return rendered


def _measured_needs(plan: Plan, target: Target) -> Target:
    """Read from the SPIR-V itself, so that the runtime's check before it makes a pipeline trusts no estimate."""
    declared = [reflect(shader.spirv) for shader in plan.shaders]
    ranges = [item for dispatch in (*plan.setup, *plan.dispatches) for item in dispatch.bindings]
    return Target(
        features=tuple(name for name in FEATURES if any(name in shader.features for shader in declared)),
        max_invocations=max((math.prod(shader.workgroup) for shader in declared), default=1),
        max_shared_bytes=max((shader.shared_bytes for shader in declared), default=0),
        max_buffer_range=max((item.size for item in ranges if not plan.buffers[item.buffer].image), default=0),
        max_bindings=max((len(shader.bindings) for shader in plan.shaders), default=0),
        max_groups=1,
        max_image_extent=max((max(buffer.image[1:]) for buffer in plan.buffers if buffer.image), default=0),
        subgroup_size=target.subgroup_size,
        matrix_shape=target.matrix_shape,
        rounds_half_to_even=target.rounds_half_to_even,
        register_tile_threads=target.register_tile_threads,
    )
