"""Finds the plans for a graph on a device: in the cache, from the compiler, or stored in the file."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from vkdelegate import serialization, shaders
from vkdelegate.runtime.execution.partition import Plans, ReadyPlans
from vkdelegate.runtime.options import Options
from vkdelegate.serialization.cache import read_cache, write_cache
from vkdelegate.serialization.errors import ToolchainError
from vkdelegate.serialization.files import digest
from vkdelegate.serialization.payload import GraphSource, Payload, StoredPlans
from vkdelegate.serialization.plan import (
    Plan,
    Shader,
    ShaderListener,
    decode_cases,
    decode_plans,
    encode_cases,
    encode_plans,
)
from vkdelegate.serialization.target import LIMITS, Target
from vkdelegate.serialization.tuning import Winners, decode_tuning, encode_tuning
from vkdelegate.shaders.discovery import NoCompilerError, find_toolchain, warn_of_loss
from vkdelegate.shaders.float_controls import preserving_special_floats
from vkdelegate.shaders.toolchain import Toolchain

_log = logging.getLogger("vkdelegate")


def _sources_in(folder: os.PathLike[str]) -> Iterator[bytes]:
    """The first load of every process reads them, and pathlib would take over twice as long."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_file():
            with open(entry, "rb", buffering=0) as file:
                yield file.read()
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _sources_in(entry)


@cache
def _compiler_fingerprint() -> str:
    """Changes with any file that shapes a plan, so that an upgrade or an edit never meets a stale one."""
    folders = [Path(package.__file__ or "").parent for package in (serialization, shaders)]
    folders.append(folders[0].with_name("compiler"))
    return digest(*(source for folder in folders for source in _sources_in(folder)))


def remember_winners(payload: GraphSource, device: str, winners: Winners) -> None:
    write_cache("tuning", digest(payload.identity, device), encode_tuning({device: winners}))


def winners_for(payload: GraphSource, device: str, in_file: Mapping[str, Winners]) -> Winners:
    """What was tuned on this machine comes before what the file brings."""
    return {**in_file, **decode_tuning(read_cache("tuning", digest(payload.identity, device)))}.get(device, {})


def plans_for(payload: GraphSource, target: Target, options: Options, winners: Winners) -> Plans:
    try:
        toolchain = find_toolchain(target, options.compiler)
    except NoCompilerError as error:
        stored = _stored_in(payload)
        if options.storage in (None, payload.graph().storage) and (best := _best_fit(stored, target)):
            if best is stored.get("minimum") and target.features:
                _warn_of_minimum_plan(str(error))
            return ReadyPlans(_fitted(best.plans, target))
        raise ToolchainError(f"{_why_none_fits(stored, target, options)}, and {error}") from error

    # The export host's compiler may have been newer than this one.
    if lost := set(toolchain.lost_features(target)):
        best = None if options.storage else _best_fit(_stored_in(payload), target)
        if best and any(lost.intersection(plan.needs.features) for plan in best.plans):
            return ReadyPlans(_fitted(best.plans, target))
        warn_of_loss(toolchain, target)
    return _CompiledPlans(payload, toolchain.restrict(target), toolchain, options, winners)


@cache
def _warn_of_minimum_plan(cause: str) -> None:
    _log.warning(
        "Models run on their stored plan for the weakest device, which is several times slower, since %s", cause
    )


class _CompiledPlans:
    """Each comes from the cache, or else from the compiler, which a warm load does not even import."""

    def __init__(
        self, payload: GraphSource, target: Target, toolchain: Toolchain, options: Options, winners: Winners
    ) -> None:
        self._payload, self._target, self._toolchain, self._options, self._winners = (
            payload,
            target,
            toolchain,
            options,
            winners,
        )
        self._key = digest(
            payload.identity, repr((target, options.storage, winners)), toolchain.identity, _compiler_fingerprint()
        )
        self.cases = decode_cases(
            self._cached("cases", lambda: encode_cases([case.header for case in self._size_cases]))
        )

    def plan(self, number: int, listener: ShaderListener | None = None) -> Plan:
        return decode_plans(self._cached(str(number), lambda: encode_plans([self._compile(number, listener)])))[0]

    def _cached(self, name: str, make: Callable[[], bytes]) -> bytes:
        if (data := read_cache("plans", digest(self._key, name))) is None:
            write_cache("plans", digest(self._key, name), data := make())
        return data

    @cached_property
    def _size_cases(self) -> list[Any]:
        from vkdelegate.compiler.cases import cases_of

        graph = self._payload.graph()
        return cases_of(replace(graph, storage=self._options.storage or graph.storage), self._target)

    def _compile(self, number: int, listener: ShaderListener | None) -> Plan:
        from vkdelegate.compiler.kernels.selection import tuned
        from vkdelegate.compiler.planner import Planner

        planner = Planner(self._size_cases[number], self._target)
        return planner.plan(self._toolchain, self._options.progress, tuned(self._winners), listener)


def _fitted(plans: Sequence[Plan], target: Target) -> Sequence[Plan]:
    """A plan for a lesser device does not ask to keep NaN, and a driver that is not asked may drop it."""
    if "special_floats" not in target.features:
        return plans

    def fitted(shader: Shader) -> Shader:
        return replace(shader, spirv=preserving_special_floats(shader.spirv))

    return tuple(replace(plan, shaders=tuple(map(fitted, plan.shaders))) for plan in plans)


def _stored_in(source: GraphSource) -> dict[str, StoredPlans]:
    return source.stored() if isinstance(source, Payload) else {}


def _lacks(entry: StoredPlans, target: Target) -> list[str]:
    return list(dict.fromkeys(item for plan in entry.plans for item in target.lacks(plan.needs)))


def _best_fit(stored: Mapping[str, StoredPlans], target: Target) -> StoredPlans | None:
    """Of those that fit, the one made for the most similar kind of device that uses the most of this one."""

    def merit(entry: StoredPlans) -> tuple[int, ...]:
        needs, is_kin = entry.plans[-1].needs, entry.family == target.family
        return (
            is_kin and entry.is_tuned,
            "cooperative_matrix" in needs.features,
            is_kin,
            needs.register_tile_threads == target.register_tile_threads,
            len(needs.features),
            *(getattr(needs, name) for name in LIMITS),
        )

    return max((entry for entry in stored.values() if not _lacks(entry, target)), key=merit, default=None)


def _why_none_fits(stored: Mapping[str, StoredPlans], target: Target, options: Options) -> str:
    if not stored:
        return "the file has no stored plan (add one with `vkdelegate pack`)"
    if options.storage:
        return f"the file has no stored plan for {options.storage} storage"
    reasons = "; ".join(f"'{name}' needs {' and '.join(_lacks(entry, target))}" for name, entry in stored.items())
    return f"no stored plan fits this device ({reasons})"
