"""Runs one compute shader on numpy arrays."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.execution.arguments import as_array
from vkdelegate.runtime.execution.timing import Timer, time_repeated
from vkdelegate.runtime.execution.transfers import Transfers
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.descriptors import create_descriptor_sets
from vkdelegate.runtime.vulkan.device import Scope, open_device
from vkdelegate.runtime.vulkan.memory import Placement, allocate
from vkdelegate.runtime.vulkan.pipelines import create_layout, create_pipeline
from vkdelegate.serialization.errors import InputError, UnsupportedError
from vkdelegate.serialization.plan import Parameter, Shader
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.discovery import Compiler, find_toolchain
from vkdelegate.shaders.reflection import Constant, Resource, reflect
from vkdelegate.shaders.user_templates import render_user_template

Array = NDArray[Any]
Extent = int | Sequence[int]


@dataclass(frozen=True)
class KernelResult:
    outputs: dict[str, Array]  # each buffer that the shader may write, as it was after one dispatch
    seconds: float  # of one dispatch


def _check_names(kind: str, given: Mapping[str, Any], declared: Sequence[str], are_required: bool = True) -> None:
    unknown, missing = (name for name in given if name not in declared), (n for n in declared if n not in given)
    for problem, name in (
        ("has no", next(unknown, None)),
        ("needs the", next(missing, None) if are_required else None),
    ):
        if name is not None:
            raise InputError(f"the shader {problem} {kind} '{name}'. It declares: {', '.join(declared) or 'none'}")


def _constant_bytes(name: str, value: Any, declared: Constant) -> bytes:
    if not declared.dtype:
        raise UnsupportedError(f"the constant '{name}' is neither a scalar nor a vector. Pass it in a buffer")
    shape = (declared.count,) if declared.count > 1 else ()
    array = as_array(value, Parameter(name, declared.dtype, shape, None))
    if shape and array.shape != shape:
        raise InputError(f"the constant '{name}' needs {declared.count} numbers, but got {array.size}")
    return (array.astype(np.uint32) if declared.dtype == "bool" else array).tobytes()


class Kernel:
    """A compute shader, from GLSL text or a path, which may be a jinja2 template of `variables`.

    `constants` are specialization constants, by name or by id.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        variables: Mapping[str, Any] | None = None,
        constants: Mapping[Any, Any] | None = None,
        device: int | str | None = None,
        compiler: Compiler = None,
    ) -> None:
        self._device, self._name = open_device(device), "the shader" if isinstance(source, str) else str(source)
        self._target = Options().restrict(self._device.adapter.target)
        try:
            text = source if isinstance(source, str) else Path(source).read_text("utf-8-sig", "replace")
        except OSError as error:
            raise InputError(f"cannot read {source}: {error.strerror}") from error
        glsl = render_user_template(text, self._name, variables or {})
        (self._spirv,) = find_toolchain(self._target, compiler).compile([glsl])

        declared = reflect(self._spirv).spec_constants
        by_id = {constant.place: name for name, constant in declared.items()}
        given = {by_id.get(key, key): value for key, value in (constants or {}).items()}
        _check_names("specialization constant", given, list(declared), are_required=False)
        self._constants = {declared[n].place: _constant_bytes(n, value, declared[n]) for n, value in given.items()}
        sizes = {declared[name].place: int(value) for name, value in given.items() if "int" in declared[name].dtype}
        self._declared = reflect(self._spirv, sizes)
        self._check_device()

    @property
    def workgroup_size(self) -> tuple[int, ...]:
        return self._declared.workgroup

    @property
    def buffers(self) -> tuple[str, ...]:
        """Their names, in the order of their bindings."""
        return tuple(resource.name for resource in self._resources)

    @property
    def _resources(self) -> list[Resource]:
        """Of several declarations of one binding, a writable one stands for all."""
        ranked = sorted(self._declared.resources, key=lambda item: (item.binding, not item.is_read_only))
        return list({resource.binding: resource for resource in ranked}.values())

    @property
    def _push_bytes(self) -> int:
        constants = self._declared.push_constants.values()
        return max((item.place + item.count * np.dtype(item.dtype or "u1").itemsize for item in constants), default=0)

    def _check_device(self) -> None:
        declared, limits = self._declared, self._device.adapter.properties.limits
        if odd := [item.name for item in declared.resources if item.set or item.kind not in "bu"]:
            raise UnsupportedError(
                f"'{odd[0]}' is not a storage or uniform buffer in set 0, which is all that runs here"
            )
        needs = Target(
            tuple(declared.features - {"subgroups"}),
            math.prod(declared.workgroup),
            declared.shared_bytes,
            max_buffer_range=0,
            max_bindings=max((item.binding + 1 for item in declared.resources), default=0),
            max_groups=1,
            matrix_shape=self._target.matrix_shape,
        )
        missing = self._target.lacks(needs)
        if not all(0 < size <= most for size, most in zip(declared.workgroup, limits.maxComputeWorkGroupSize)):
            missing.append(f"workgroups of {list(declared.workgroup)}")
        if self._push_bytes > limits.maxPushConstantsSize:
            missing.append(f"{self._push_bytes} bytes of push constants")
        if missing:
            raise UnsupportedError(
                f"{self._name} needs {' and '.join(missing)}, which {self._device.adapter.name} lacks"
            )

    def _arrays(self, buffers: Mapping[str, Any] | Sequence[Any]) -> list[Array]:
        if not isinstance(buffers, Mapping):
            if isinstance(buffers, np.ndarray) or len(buffers) != len(self.buffers):
                raise InputError(f"the shader needs a list of {len(self.buffers)} array(s): {', '.join(self.buffers)}")
            buffers = dict(zip(self.buffers, buffers))
        _check_names("buffer", buffers, self.buffers)
        arrays = [np.asarray(buffers[name]) for name in self.buffers]
        for resource, array in zip(self._resources, arrays):
            if array.dtype.hasobject or resource.dtype not in (None, array.dtype.name):
                raise InputError(
                    f"the buffer '{resource.name}' holds {resource.dtype or 'numbers'}, but its array is "
                    f"{array.dtype}. Convert it with .astype, or reinterpret it with .view"
                )
            limits = self._device.adapter.properties.limits
            most = self._target.max_buffer_range if resource.kind == "b" else limits.maxUniformBufferRange
            if not 0 < array.nbytes <= most:
                raise InputError(
                    f"the buffer '{resource.name}' has {array.nbytes:,} bytes, and must have 1 to {most:,}"
                )
        return [np.asarray(array, array.dtype.newbyteorder("="), order="C") for array in arrays]

    def _grid(self, groups: Extent | None, threads: Extent | None) -> tuple[int, int, int]:
        if (groups is None) == (threads is None):
            raise InputError("give either groups, or threads to be rounded up to whole groups")
        extent = [*np.array(threads if groups is None else groups, ndmin=1).tolist(), 1, 1]
        x, y, z = (count if threads is None else -(-count // size) for count, size in zip(extent, self.workgroup_size))
        most = list(self._device.adapter.properties.limits.maxComputeWorkGroupCount)
        if len(extent) > 5 or not all(isinstance(n, int) and 0 <= n <= limit for n, limit in zip((x, y, z), most)):
            raise InputError(f"a grid of {[x, y, z]} groups is not within the device's {most}")
        return x, y, z

    def run(
        self,
        buffers: Mapping[str, Any] | Sequence[Any],
        *,
        groups: Extent | None = None,
        threads: Extent | None = None,
        push: Mapping[str, Any] | None = None,
        seconds: float = 0,
        timer: Timer | None = None,
        barriers: bool = True,
    ) -> KernelResult:
        """Dispatch on copies of `buffers`, which are given by name or in order. `push` has the push constants.

        With `seconds`, it is dispatched again and again for about that long, with or without `barriers` between,
        and the best time is given. `timer` is "timestamps", the default where there are any, or "wall".
        """
        arrays, grid, pushed = self._arrays(buffers), self._grid(groups, threads), bytearray(self._push_bytes)
        _check_names("push constant", push or {}, list(self._declared.push_constants))
        for name, constant in self._declared.push_constants.items():
            data = _constant_bytes(name, (push or {})[name], constant)
            pushed[constant.place : constant.place + len(data)] = data
        by_binding = {resource.binding: number for number, resource in enumerate(self._resources)}
        # Bindings that the shader skips get a buffer that it never sees.
        order = [by_binding.get(binding, -1) for binding in range(max(by_binding, default=-1) + 1)]
        kinds = "".join(self._resources[number].kind if number >= 0 else "b" for number in order)
        subgroup_size = self._target.subgroup_size * (
            "subgroups" in self._declared.features & set(self._target.features)
        )
        shader = Shader(
            self._name, self._spirv, kinds, subgroup_size * (self.workgroup_size[0] % max(subgroup_size, 1) == 0)
        )

        with Scope(self._device) as scope:
            layout = create_layout(scope, kinds, len(pushed))
            pipeline = create_pipeline(scope, shader, layout, self._name, scope.device.vk.ffi.NULL, self._constants)
            regions = allocate(scope, [*(array.nbytes for array in arrays), 16], Placement.DEVICE)
            transfers = Transfers(scope, sum(region.size for region in regions))
            for array, region in zip(arrays, regions):
                transfers.write(array.reshape(-1).view(np.uint8), region)
            transfers.flush()
            (bindings,) = create_descriptor_sets(scope, [pipeline], [[regions[number] for number in order]])

            def dispatch(recording: Recording, count: int) -> None:
                recording.bind(pipeline, bindings, bytes(pushed))
                for number in range(count):
                    if number and barriers:
                        recording.barrier()
                    recording.dispatch(grid)

            time_repeated(scope, dispatch, 0, "wall")
            outputs = {
                resource.name: transfers.read(region).view(array.dtype).reshape(array.shape)
                for resource, region, array in zip(self._resources, regions, arrays)
                if not resource.is_read_only
            }
            return KernelResult(outputs, time_repeated(scope, dispatch, seconds, timer))
