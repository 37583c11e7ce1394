"""Adds stored plans to a .pte that exists. It needs a shader compiler, and no torch."""

import logging
from collections.abc import Mapping

from vkdelegate.compiler.kernels.selection import tuned
from vkdelegate.compiler.planner import compile_plans
from vkdelegate.runtime.imported import ImportedGraph
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.plans import winners_for
from vkdelegate.runtime.session import graph_sources
from vkdelegate.serialization.errors import InputError, UnsupportedError
from vkdelegate.serialization.gpu_families import BRANDS
from vkdelegate.serialization.graph import Graph
from vkdelegate.serialization.payload import Payload, StoredPlans, encode_payload
from vkdelegate.serialization.profiles import BASELINE, PROFILES
from vkdelegate.serialization.pte import Method, ProgramFile, Slot
from vkdelegate.serialization.repacking import Piece, with_payloads
from vkdelegate.serialization.target import Target
from vkdelegate.serialization.tuning import APPENDIX_ENTRY, Winners, decode_tuning
from vkdelegate.shaders.discovery import find_toolchain, warn_of_loss
from vkdelegate.tools.conversion import matching_slots

_log = logging.getLogger("vkdelegate")


class Packer:
    """`devices` has the name of the device that a target describes, where that is known."""

    def __init__(
        self, file: ProgramFile, targets: Mapping[str, Target], devices: Mapping[str, str], options: Options
    ) -> None:
        self._file, self._targets, self._devices, self._options = file, targets, devices, options
        self._tuning = decode_tuning(file.appendix.get(APPENDIX_ENTRY))
        self._weights: dict[str, Piece] = {}
        self.tuned_on: dict[str, str] = {}  # the device whose tuning each target got

    def pack(self, sized: Mapping[str, ImportedGraph]) -> list[Piece]:
        """The pieces of the new file. `sized` has the calls of ExecuTorch's own backend whose sizes are dynamic."""
        if not any(method.calls for method in self._file.methods.values()):
            raise InputError(f"{self._file.name} delegates nothing to Vulkan. Export it with `vkdelegate export`")
        payloads = {name: self._payloads(method, sized) for name, method in self._file.methods.items()}
        return with_payloads(self._file, payloads, self._weights)

    def _payloads(self, method: Method, sized: Mapping[str, ImportedGraph]) -> list[bytes]:
        payloads = []
        for call, source in zip(method.calls, graph_sources(method)):
            if isinstance(source, Payload):
                graph, stored, arity = source.graph(), source.stored(), source.arity
            else:
                graph = self._converted(source, sized, [method.slots[slot] for slot in call.arguments])
                stored, arity = {}, ()
            payloads.append(encode_payload(graph, self._with_new_plans(stored, graph, source), arity))
        return payloads

    def _converted(self, source: ImportedGraph, sized: Mapping[str, ImportedGraph], slots: list[Slot]) -> Graph:
        if source.place not in sized and any(slot.is_dynamic for slot in slots):
            raise InputError(
                f"{self._file.name} has dynamic sizes, and does not say along which axes. After its name, give example "
                "inputs in which each dynamic size is below its bound, as FILE or METHOD:FILE"
            )
        self._weights.update(source.blob.constants)
        return matching_slots(sized.get(source.place, source).graph(), slots)

    def _with_new_plans(
        self, stored: dict[str, StoredPlans], graph: Graph, source: Payload | ImportedGraph
    ) -> dict[str, StoredPlans]:
        missing = {} if BASELINE in stored else {BASELINE: PROFILES[BASELINE]}
        for name, target in {**missing, **self._targets}.items():
            toolchain, winners = find_toolchain(target, self._options.compiler), self._winners(name, target, source)
            warn_of_loss(toolchain, target)
            try:
                plans = compile_plans(
                    graph, toolchain.restrict(target), toolchain, self._options.progress, tuned(winners)
                )
                stored[name] = StoredPlans.of(target, plans, is_tuned=bool(winners))
            except UnsupportedError as error:
                if name in self._targets:
                    raise UnsupportedError(f"the model cannot run on the target '{name}': {error}") from error
                _log.warning("The file holds no plan for the %s profile: %s", name, error)
        return stored

    def _winners(self, name: str, target: Target, source: Payload | ImportedGraph) -> Winners:
        """Those of the target's own device, or else of another of its family."""
        brand = BRANDS.get(target.family)
        kin = (device for device in self._tuning if brand and brand in device.lower())
        for device in filter(None, (self._devices.get(name), *kin)):
            if winners := winners_for(source, device, self._tuning):
                self.tuned_on[name] = device
                return winners
        return {}
