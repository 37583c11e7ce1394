"""A loaded .pte."""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from vkdelegate.runtime.execution.arguments import check_count
from vkdelegate.runtime.methods import DelegatedMethod, MixedMethod
from vkdelegate.runtime.options import DEFAULT_TIMEOUT, Options
from vkdelegate.runtime.results import check_out, deliver, mutated_inputs
from vkdelegate.runtime.session import Session
from vkdelegate.runtime.vulkan.api import is_forked, refuse_after_fork
from vkdelegate.serialization.errors import DeviceError, InputError
from vkdelegate.serialization.graph import StorageKind
from vkdelegate.serialization.pte import DataPaths, Method, ProgramFile, Source
from vkdelegate.serialization.tuning import APPENDIX_ENTRY, decode_tuning
from vkdelegate.shaders.discovery import Compiler


class Program:
    """A model on a Vulkan device. Make one with `load`. Threads may share it; their runs take turns."""

    def __init__(self, file: ProgramFile, options: Options) -> None:
        self._file = file
        self._session = Session(file.weight, options, decode_tuning(file.appendix.get(APPENDIX_ENTRY)))
        self._state = self._session.weights.state
        self._lock = threading.RLock()
        self._release = weakref.finalize(self, self._session.close)
        try:
            self._methods = {name: self._load(method) for name, method in file.methods.items()}
        except BaseException:
            self._release()
            raise

    @property
    def device_name(self) -> str:
        return self._session.device.adapter.name

    def run(
        self, *inputs: Any, method: str = "forward", out: Sequence[NDArray[Any]] | None = None
    ) -> list[NDArray[Any]]:
        """Run `method` on numpy arrays. The outputs are new arrays, in the order of the flattened result.

        `out`, such as the result of an earlier run, gives arrays to fill instead. An input that the model
        mutates is changed in place, unless it is read-only.
        """
        refuse_after_fork()
        with self._lock:
            self._check_open()
            found, loaded = self._file.method(method), self._methods[method]
            check_count(method, loaded.input_names, inputs)
            mutated = mutated_inputs(found, inputs) if found.writes else []
            if out is not None:
                check_out(found, out)
            try:
                with self._state.changed_whole_or_spoiled():
                    return deliver(loaded.run(inputs), mutated, out)
            except DeviceError:
                self._free()
                raise

    def reset(self) -> None:
        """Return every buffer that runs mutate to the value that it had at export."""
        refuse_after_fork()
        with self._lock:
            self._check_open()
            for method in self._methods.values():
                if isinstance(method, MixedMethod):
                    method.reset()
            self._state.reset()

    def close(self) -> None:
        """Free the device's memory. Closing twice does no harm."""
        if not is_forked():
            with self._lock:
                self._free()

    def __enter__(self) -> "Program":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _largest_shapes(self, method: str) -> list[tuple[int, ...]]:
        found = self._file.method(method)
        return [found.slots[slot].shape for slot in found.inputs]

    def _load(self, method: Method) -> DelegatedMethod | MixedMethod:
        return (
            MixedMethod(self._file, method, self._session) if method.foreign else DelegatedMethod(method, self._session)
        )

    def _free(self) -> None:
        self._methods.clear()
        self._release()

    def _check_open(self) -> None:
        if not self._release.alive:
            raise InputError("the program is closed, by `close` or by a failure of its device. Load it again")


def load(
    source: Source,
    *,
    data: DataPaths = None,
    device: int | str | None = None,
    profile: str | os.PathLike[str] | None = None,
    compiler: Compiler = None,
    storage: StorageKind | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Program:
    """Load a .pte from a path or from bytes.

    `data` names .ptd files with its weights; by default it is the one beside it with the same name.
    `device` is a device's number, or part of its name. By default a real GPU is preferred to a software one.
    `profile` restricts the device to a named profile or a target file. `compiler` names a glslc or glslangValidator.
    `storage` overrides the one chosen at export. A run fails after `timeout` seconds.
    """
    return Program(ProgramFile(source, data), Options(device, profile, compiler, storage, timeout))
