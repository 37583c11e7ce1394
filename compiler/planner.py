"""Runs the passes in order, and assembles their results into a plan."""

from collections.abc import Callable, Sequence

from vkdelegate.compiler.bindings import Resource
from vkdelegate.compiler.codegen import RenderedKernel, render_kernel
from vkdelegate.compiler.fusion import Kernel, fuse
from vkdelegate.compiler.inlining import inline
from vkdelegate.compiler.ir import Output, Pointwise, Source, Tensor, Update, topological_order
from vkdelegate.compiler.kernels import family_of
from vkdelegate.compiler.kernels.family import Job
from vkdelegate.compiler.lowering import lower
from vkdelegate.compiler.memory import Hazards, allocate, schedule
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.files import digest
from vkdelegate.serialization.graph import Graph, Value
from vkdelegate.serialization.plan import Buffer, Dispatch, Plan, Port, Range, Role, Shader
from vkdelegate.serialization.target import FEATURES, Target
from vkdelegate.shaders.toolchain import Progress, Toolchain
from vkdelegate.shaders.variants import Variant

Chooser = Callable[[Job, Sequence[Variant]], Variant]

_SOURCE_ROLES = {"input": Role.INPUT, "weight": Role.WEIGHT, "state": Role.STATE}


def best_guess(job: Job, candidates: Sequence[Variant]) -> Variant:
    return candidates[0]


def compile_graph(
    graph: Graph, target: Target, toolchain: Toolchain, progress: Progress | None = None, choose: Chooser = best_guess
) -> Plan:
    planner = _Planner(graph, target, choose)
    setup, dispatches = planner.dispatches(is_constant=True), planner.dispatches(is_constant=False)
    inputs = tuple(map(planner.port, graph.inputs, planner.lowered.inputs))
    outputs = tuple(map(planner.port, graph.outputs, planner.lowered.outputs))
    rendered = [kernel for _, kernel in planner.shaders.values()]
    binaries = toolchain.compile([kernel.source for kernel in rendered], progress)
    shaders = tuple(
        Shader(str(k.variant), binary, len(k.resources), target.subgroup_size if "subgroups" in k.features else 0)
        for k, binary in zip(rendered, binaries)
    )
    features = tuple(sorted({feature for kernel in rendered for feature in kernel.features}))
    buffers = tuple(planner.buffers)
    return Plan(features, target.max_groups, graph.symbols, buffers, inputs, outputs, shaders, setup, dispatches)


class _Planner:
    def __init__(self, graph: Graph, target: Target, choose: Chooser) -> None:
        self._symbols, self._target, self._choose = graph.symbols, target, choose
        self.lowered = lower(graph)
        order = topological_order(
            (
                *self.lowered.inputs,
                *(u.state for u in self.lowered.updates),
                *self.lowered.outputs,
                *self.lowered.updates,
            )
        )
        stages, self._storages = inline(order, graph.precision, target.max_bindings)
        self._kernels = fuse(stages, target.max_bindings)
        self._ranges: dict[Resource, Range] = {}
        self._packed: dict[str, Range] = {}
        self.buffers: list[Buffer] = []
        self.shaders: dict[str, tuple[int, RenderedKernel]] = {}

    def port(self, value: Value, tensor: Tensor) -> Port:
        return Port(value.name, value.dtype, value.shape, value.equals, self._range(tensor).buffer)

    def dispatches(self, is_constant: bool) -> tuple[Dispatch, ...]:
        waves = schedule([kernel for kernel in self._kernels if kernel.root.is_constant == is_constant])
        if not is_constant:
            self._place_activations(waves)
        hazards = Hazards()
        dispatches = []
        for wave in waves:
            rendered = {kernel: self._render(kernel) for kernel in wave}
            if is_constant:
                wave = [kernel for kernel in wave if self._place_packed(kernel, rendered[kernel])]
            accesses = [
                ([self._range(t) for t in kernel.reads], [self._range(write.tensor) for write in kernel.writes])
                for kernel in wave
            ]
            # A wave's barrier goes before its first kernel, whichever of them needs it.
            barrier = any(hazards.needs_barrier(*access) for access in accesses)
            if barrier:
                hazards.clear()
            for kernel, access in zip(wave, accesses):
                shader = rendered[kernel]
                hazards.add(*access)
                number, _ = self.shaders.setdefault(shader.source, (len(self.shaders), shader))
                bindings = tuple(map(self._range, shader.resources))
                is_first = kernel is wave[0]
                dispatches.append(
                    Dispatch(number, bindings, shader.groups, barrier and is_first, shader.work, self._label(kernel))
                )
        return tuple(dispatches)

    def _label(self, kernel: Kernel) -> str:
        tensor = kernel.root.tensor
        node = next((self.lowered.origins[t] for t in (tensor, *tensor.inputs) if t in self.lowered.origins), None)
        shapes = (
            [item.shape for item in kernel.root.fields[:2]] if not isinstance(tensor, Pointwise) else [tensor.shape]
        )
        where = f"{node.op} {node.module_path}".strip() if node else "output"
        return f"{where} {' '.join(str(list(shape)) for shape in shapes)}"

    def _render(self, kernel: Kernel) -> RenderedKernel:
        job = Job(kernel, self._storages, self._target)
        candidates = family_of(kernel.root.tensor).candidates(job)
        if not candidates:
            raise UnsupportedError(f"no kernel for {self._label(kernel)} fits this device's limits")
        rendered = render_kernel(job, self._choose(job, candidates), self._symbols)
        if missing := sorted(rendered.features.difference(self._target.features)):
            needs = " and ".join(FEATURES[feature] for feature in missing)
            raise UnsupportedError(f"{self._label(kernel)} needs {needs}, which this device lacks")
        if len(rendered.resources) > self._target.max_bindings:
            raise UnsupportedError(f"{self._label(kernel)} reads more tensors than this device can bind at once")
        for tensor in (resource for resource in rendered.resources if isinstance(resource, Tensor)):
            size, limit = self._storages[tensor].size, self._target.max_buffer_range
            if size > limit:
                raise UnsupportedError(
                    f"{self._label(kernel)} uses a tensor of {size:,} bytes, and this device binds at most "
                    f'{limit:,}. Export with precision="fp16" or with smaller shapes'
                )
        return rendered

    def _place_packed(self, kernel: Kernel, rendered: RenderedKernel) -> bool:
        """Name each packed weight by its recipe, so that equal ones are one. False if they are made already."""
        keys = [self.buffers[self._range(item).buffer].key for item in rendered.resources if item in kernel.reads]
        known = len(self.buffers)
        for number, write in enumerate(kernel.writes):
            key = digest(rendered.source, str(number), *keys)
            if key not in self._packed:
                self._packed[key] = self._new_buffer(Role.PACKED, self._storages[write.tensor].size, key)
            self._ranges[write.tensor] = self._packed[key]
        return len(self.buffers) > known

    def _place_activations(self, waves: Sequence[Sequence[Kernel]]) -> None:
        written = [write.tensor for wave in waves for kernel in wave for write in kernel.writes]
        sizes = {tensor: self._storages[tensor].size for tensor in written if not isinstance(tensor, Output | Update)}
        offsets = allocate(waves, sizes, self._target.binding_alignment)
        if offsets:
            arena = self._new_buffer(Role.ARENA, max(offsets[tensor] + sizes[tensor] for tensor in offsets)).buffer
            self._ranges.update({tensor: Range(arena, offset, sizes[tensor]) for tensor, offset in offsets.items()})

    def _range(self, resource: Resource) -> Range:
        if resource not in self._ranges:
            if isinstance(resource, Role):
                placed = self._new_buffer(resource, 4 * len(self._symbols) if resource == Role.SIZES else 4)
            elif isinstance(resource, Source):
                key = resource.value.data.key if resource.value.data else ""
                name = resource.value.name if resource.kind == "state" else ""
                placed = self._new_buffer(_SOURCE_ROLES[resource.kind], self._storages[resource].size, key, name)
            elif isinstance(resource, Update):
                placed = self._range(resource.state)
            else:
                assert isinstance(resource, Output)
                placed = self._new_buffer(Role.OUTPUT, self._storages[resource].size)
            self._ranges[resource] = placed
        return self._ranges[resource]

    def _new_buffer(self, role: Role, size: int, key: str = "", name: str = "") -> Range:
        self.buffers.append(Buffer(role, size, key, name))
        return Range(len(self.buffers) - 1, 0, size)
