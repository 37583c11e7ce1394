"""Runs the passes in order, and assembles their results into a plan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from vkdelegate.compiler.binaries import compile_kernels, needs_of, shader_of
from vkdelegate.compiler.cases import SizeCase, cases_of
from vkdelegate.compiler.codegen.bindings import Surroundings
from vkdelegate.compiler.codegen.images import Images
from vkdelegate.compiler.ir.expressions import Purpose, Tensor
from vkdelegate.compiler.ir.primitives import Matmul, Pointwise, topological_order
from vkdelegate.compiler.kernels.accounting import flops, source_nodes, traffic
from vkdelegate.compiler.kernels.family import Job
from vkdelegate.compiler.kernels.rendering import RenderedKernel, render_kernel
from vkdelegate.compiler.kernels.selection import Chooser, Selector, best_guess
from vkdelegate.compiler.ops.lowering import lower
from vkdelegate.compiler.passes.folded_norms import with_folded_norms
from vkdelegate.compiler.passes.forwarding import with_forwarded_rows
from vkdelegate.compiler.passes.fusion import FusedKernel, fuse
from vkdelegate.compiler.passes.inlining import Inliner
from vkdelegate.compiler.passes.precision import HalfPolicy
from vkdelegate.compiler.passes.scopes import Scopes
from vkdelegate.compiler.passes.specializing import specialized
from vkdelegate.compiler.passes.verifier import verify_stages, verify_tensors, verify_waves
from vkdelegate.compiler.scheduling.loops import LoopSpan, timeline_of
from vkdelegate.compiler.scheduling.memory import Hazards, schedule
from vkdelegate.compiler.scheduling.placement import BufferTable, activations
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import MAX_ELEMENTS, Graph, Value
from vkdelegate.serialization.plan import MOST_PUSHED, Alternative, Dispatch, Loop, Measure, Plan, Port, ShaderListener
from vkdelegate.serialization.symbolic import symbols_in, upper
from vkdelegate.serialization.target import FEATURES, Target
from vkdelegate.shaders.toolchain import Progress, Toolchain

_SHRINK = 'Export with precision="fp16" or with smaller shapes'


def compile_plans(
    graph: Graph, target: Target, toolchain: Toolchain, progress: Progress | None = None, choose: Chooser = best_guess
) -> tuple[Plan, ...]:
    """The plans that together serve `graph`; see Plans in plan.fbs."""
    cases, plans = cases_of(graph, target), list[Plan]()
    for case in cases:
        if progress:
            progress(f"Choosing kernels for plan {len(plans) + 1} of {len(cases)}", 0, 0)
        plans.append(Planner(case, target).plan(toolchain, progress, choose))
    return tuple(plans)


class Planner:
    """Everything up to the choice of variants is done once, however many plans are made.

    `taps` become further outputs, without changing how anything else is fused or rounded.
    """

    def __init__(self, case: SizeCase, target: Target, taps: Sequence[Value] = ()) -> None:
        self.case, self.target, graph = case, target, case.graph
        self.lowered = specialized(case.lowered or lower(graph), case.sizes)
        self._scopes = Scopes(self.lowered)
        order = self._scopes.order
        verify_tensors(order)
        single = (tensor for tensor, node in self.lowered.origins.items() if node.is_single)
        inliner = Inliner(self._scopes, HalfPolicy(graph.precision, order, single), target)
        self.storages = inliner.storages
        self.outputs: list[tuple[Value, Tensor]] = list(zip(graph.outputs, self.lowered.outputs))
        kernels = self._fuse(inliner)
        if taps:
            self._add_taps(taps, inliner, set(order), kernels)
            kernels = self._fuse(inliner)
        self._faults = tuple(dict.fromkeys(fault for kernel in kernels for fault in kernel.faults))
        self.setup_waves = schedule([kernel for kernel in kernels if kernel.root.is_constant])
        self.timeline = timeline_of([kernel for kernel in kernels if not kernel.root.is_constant])
        self.waves = self.timeline.waves
        verify_waves((*self.setup_waves, *self.waves), self.storages)

    def _fuse(self, inliner: Inliner) -> list[FusedKernel]:
        stages = with_folded_norms(inliner.stages, self.storages, self.case.sizes, self.target)
        stages = with_forwarded_rows(stages, self.lowered.states, self.storages, self.target)
        verify_stages(stages, self.storages)
        return fuse(stages, self.storages, self.target)

    def _add_taps(
        self, values: Sequence[Value], inliner: Inliner, known: set[Tensor], kernels: Sequence[FusedKernel]
    ) -> None:
        # What passed from one fused stage to the next was never rounded, so it is shown unrounded.
        written = {write.tensor for kernel in kernels for write in kernel.writes}
        for tensor in (stage.tensor for stage in inliner.stages if stage.tensor not in written):
            self.storages[tensor] = replace(self.storages[tensor], dtype=tensor.dtype)
        for value in (value for value in values if self._can_be_shown(value)):
            shown = self.lowered.tensors[value].field
            tap = Pointwise(*value.real_form, shown, output_number=len(self.outputs), purpose=Purpose.TAP)
            for tensor in topological_order([tap], skip=known.__contains__):
                inliner.visit(tensor)
                known.add(tensor)
            self.outputs.append((value, tap))

    def _can_be_shown(self, value: Value) -> bool:
        """Not from inside a loop or a branch, nor with a size that the executor does not learn."""
        tensor, unreported = self.lowered.tensors.get(value), self.lowered.measures.keys() - self.lowered.reports.keys()
        return (
            tensor is not None
            and self._scopes.is_always_computed(tensor)
            and unreported.isdisjoint(symbols_in(*value.shape))
        )

    def jobs(self, waves: Sequence[Sequence[FusedKernel]]) -> Iterator[Job]:
        """The matmuls of a wave share the device in proportion to their arithmetic."""
        allows_half_sums = self.case.graph.precision == "fp16-fast"
        for wave in waves:
            work = {kernel: flops(kernel) for kernel in wave if isinstance(kernel.root.tensor, Matmul)}
            total = sum(work.values())
            for kernel in wave:
                share = work[kernel] / total if work.get(kernel) else 1.0
                yield Job(kernel, self.storages, self.target, share, self.case.sizes.samples[-1], allows_half_sums)

    def label(self, kernel: FusedKernel) -> str:
        tensor, origins = kernel.root.tensor, self.lowered.origins
        node = next((origins[t] for t in (tensor, *tensor.inputs) if t in origins), None)
        shapes = [operand.shape for operand in tensor.operands.values()][:2]
        where = f"{node.op} {node.module_path}".strip() if node else "output"
        return f"{where} {' '.join(str(list(shape)) for shape in shapes)}"

    def plan(
        self,
        toolchain: Toolchain,
        progress: Progress | None = None,
        choose: Chooser = best_guess,
        listener: ShaderListener | None = None,
    ) -> Plan:
        graph, target = self.case.graph, self.target
        images = Images(activations(self.waves) if graph.storage == "texture" else (), self.storages, target)
        # A size is pushed with each dispatch, which is quickest. A position may change in every run, so it is not.
        depths = {loop.counter: depth for wave in self.waves for k in wave for depth, loop in enumerate(k.scope.loops)}
        loop_depth = len(set(depths.values()))
        pushed = tuple(graph.shaping_symbols[: MOST_PUSHED - loop_depth])
        places = {symbol: place for place, symbol in enumerate(pushed)}
        places.update({counter: len(pushed) + depth for counter, depth in depths.items()})
        measures = self.lowered.measures
        surroundings = Surroundings(self.storages, target, images, graph.symbols, places, self._faults, measures)
        # How an image is laid out depends on the variant that writes it, so then there can be only one.
        selector = Selector(
            self.case.sizes.samples[-1:] if graph.storage == "texture" else self.case.sizes.samples, choose
        )
        rendered: dict[FusedKernel, RenderedKernel] = {}

        def render(job: Job) -> RenderedKernel:
            rendered[job.kernel] = self._render(job, selector, surroundings)
            return rendered[job.kernel]

        jobs = self.jobs((*self.setup_waves, *self.waves))
        on_shader = partial(listener, len(pushed) + loop_depth) if listener else None
        binaries = compile_kernels(map(render, jobs), target, toolchain, progress, on_shader)

        table = BufferTable(self.storages, target, len(graph.symbols))
        setup_waves = [[k for k in wave if table.place_packed(k, rendered[k])] for wave in self.setup_waves]
        table.place_activations(self.timeline, images.layouts, self.case.sizes)
        kernels = (rendered[kernel] for wave in (*setup_waves, *self.waves) for kernel in wave)
        distinct = {(choice.source, kernel.kinds): choice for kernel in kernels for choice in kernel.choices}
        numbers = {key: number for number, key in enumerate(distinct)}

        def dispatch(kernel: FusedKernel, barrier: bool) -> Dispatch:
            own = rendered[kernel]
            *others, last = (Alternative(x.guard, numbers[x.source, own.kinds], x.groups) for x in own.choices)
            nodes = source_nodes(kernel, self.lowered.origins, self.storages)
            return Dispatch(
                last.shader,
                tuple(map(table.bound, own.bound)),
                last.groups,
                barrier,
                own.choices[-1].work,
                self.label(kernel),
                operators="\n".join(dict.fromkeys(node.op for node in nodes)),
                modules="\n".join(dict.fromkeys(node.module_path for node in nodes if node.module_path)),
                flops=flops(kernel),
                traffic=traffic(kernel, self.storages),
                alternatives=tuple(others),
            )

        def dispatches(waves: Sequence[Sequence[FusedKernel]], spans: Sequence[LoopSpan] = ()) -> tuple[Dispatch, ...]:
            hazards = Hazards(table.whole)
            # A wave's barrier goes before its first kernel, whichever of them needs it.
            edges = {edge for span in spans for edge in (span.waves.start, span.waves.stop)}
            barriers = [hazards.enter(wave, number in edges) for number, wave in enumerate(waves)]
            return tuple(dispatch(k, barrier and k is wave[0]) for wave, barrier in zip(waves, barriers) for k in wave)

        def port(value: Value, tensor: Tensor) -> Port:
            return Port(value.name, value.dtype, value.shape, value.equals, table.whole(tensor).buffer)

        def loop(span: LoopSpan) -> Loop:
            first, end = (sum(map(len, self.waves[:edge])) for edge in (span.waves.start, span.waves.stop))
            steps = span.loop.steps if symbols_in(span.loop.steps) <= graph.given_symbols else upper(span.loop.steps)
            return Loop(first, end, steps, table.whole(span.flag).buffer if span.flag else None)

        setup, runs = dispatches(setup_waves), dispatches(self.waves, self.timeline.spans)
        loops = tuple(map(loop, self.timeline.spans))
        reported = tuple(Measure(symbol, table.whole(x).buffer) for symbol, x in self.lowered.reports.items())
        inputs = tuple(map(port, graph.inputs, self.lowered.inputs))
        outputs = tuple(port(*output) for output in self.outputs)
        shaders = tuple(shader_of(x, kinds, binaries[source], target) for (source, kinds), x in distinct.items())
        plan = Plan(
            target,
            graph.symbols,
            tuple(table.buffers),
            inputs,
            outputs,
            shaders,
            setup,
            runs,
            self.lowered.conditions_on_host,
            self._faults,
            changes_state=bool(self.lowered.updates),
            guard=self.case.sizes.guard,
            is_named=self.case.is_named,
            pushed=pushed,
            loops=loops,
            measures=reported,
        )
        return replace(plan, needs=needs_of(plan, target))

    def _render(self, job: Job, selector: Selector, surroundings: Surroundings) -> RenderedKernel:
        kernel = job.kernel
        touched = (*kernel.reads, *(write.tensor for write in kernel.writes))
        if (largest := max(upper(tensor.numel) for tensor in touched)) > MAX_ELEMENTS:
            raise UnsupportedError(
                f"{self.label(kernel)} uses a tensor of {largest:,} elements, and the limit is {MAX_ELEMENTS:,}. "
                "Export with smaller shapes"
            )
        if not (selected := selector.select(job)):
            raise UnsupportedError(f"no kernel for {self.label(kernel)} fits this device's limits")
        rendered = render_kernel(job, selected, surroundings)
        if missing := sorted(rendered.choices[-1].features.difference(self.target.features)):
            needs = " and ".join(f"{FEATURES[feature]} ({feature})" for feature in missing)
            raise UnsupportedError(f"{self.label(kernel)} needs {needs}, which this device lacks")
        if len(rendered.bound) > self.target.max_bindings:
            raise UnsupportedError(
                f"{self.label(kernel)} needs {len(rendered.bound)} bindings of up to {self.target.max_buffer_range:,} "
                f"bytes, and this device has {self.target.max_bindings}. {_SHRINK}"
            )
        return rendered
