"""A loaded .pte."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from vkdelegate.runtime.calls import Caller
from vkdelegate.runtime.execution.arguments import check_count
from vkdelegate.runtime.execution.device_arrays import ArrayPool, DeviceArray
from vkdelegate.runtime.execution.executable import Array
from vkdelegate.runtime.execution.sequel import Sequel
from vkdelegate.runtime.methods import DelegatedMethod, MixedMethod
from vkdelegate.runtime.options import DEFAULT_TIMEOUT, Options
from vkdelegate.runtime.results import check_out, mutated_inputs, owned_on_device, owned_on_host, write_back
from vkdelegate.runtime.session import Session
from vkdelegate.runtime.signature import Signature, signature_of
from vkdelegate.runtime.vulkan.api import is_forked, refuse_after_fork
from vkdelegate.serialization.errors import DeviceError, InputError
from vkdelegate.serialization.graph import StorageKind
from vkdelegate.serialization.interface import inferred_interface, read_interface
from vkdelegate.serialization.pte import DataPaths, Method, ProgramFile, Source
from vkdelegate.serialization.tuning import APPENDIX_ENTRY, decode_tuning
from vkdelegate.shaders.discovery import Compiler

_Result = TypeVar("_Result")


class Program:
    """A model on a Vulkan device. Make one with `load`. Threads may share it; their runs take turns."""

    def __init__(self, file: ProgramFile, options: Options) -> None:
        self._file = file
        self._session = Session(file.weight, options, decode_tuning(file.appendix.get(APPENDIX_ENTRY)))
        self._state = self._session.weights.state
        self._arrays = ArrayPool(self._session.weights.scope)
        self._lock = threading.RLock()
        self._release = weakref.finalize(self, self._session.close)
        self._methods: dict[str, DelegatedMethod | MixedMethod] = {}
        self._signatures: dict[str, Signature] = {}
        self._callers: dict[str, Caller] = {}
        try:
            for method in file.methods.values():
                self._load(method)
        except BaseException:
            self._release()
            raise

    @property
    def device_name(self) -> str:
        return self._session.device.adapter.name

    @property
    def methods(self) -> dict[str, Signature]:
        """What each method takes and gives: names, dtypes, shapes and the bounds of dynamic sizes."""
        return dict(self._signatures)

    def __call__(self, /, *args: Any, method: str = "forward", on_device: bool = False, **kwargs: Any) -> Any:
        """Run `method` on arguments as the model's `forward` takes them, and return the model's own structure."""
        found = self._file.method(method)
        caller = self._callers[found.name]
        inputs = caller.inputs(args, kwargs)
        self._check_devices(inputs)
        return caller.result(self._take_turn(self._run, found, inputs, None, on_device))

    def run(
        self, *inputs: Any, method: str = "forward", out: Sequence[Any] | None = None, on_device: bool = False
    ) -> list[Any]:
        """Run `method` on its flattened inputs: numpy arrays, torch tensors, DLPack objects or device arrays.

        The outputs are new numpy arrays, or `DeviceArray`s if `on_device`, in the order of the flattened result.
        `out`, such as the result of an earlier run, gives arrays to fill instead. An input that the model
        mutates is changed in place, unless it is read-only.
        """
        self._check_devices((*inputs, *out) if out is not None and isinstance(out, Sequence) else inputs)
        return self._take_turn(self._run, self._file.method(method), inputs, out, on_device)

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

    def _take_turn(self, run: Callable[..., _Result], *arguments: Any) -> _Result:
        refuse_after_fork()
        with self._lock:
            self._check_open()
            try:
                return self._state.change_whole_or_spoil(run, *arguments)
            except DeviceError:
                self._free()
                raise

    def _run(self, method: Method, inputs: Sequence[Any], out: Sequence[Any] | None, on_device: bool) -> list[Any]:
        loaded = self._methods[method.name]
        check_count(method.name, loaded.inputs, inputs)
        mutated = mutated_inputs(method, inputs) if method.writes else []
        if out is not None:
            check_out(method, out)
            on_device = any(isinstance(target, DeviceArray) for target in out)
        results = loaded.run(inputs, on_device)
        if out is None:
            outputs = results[len(mutated) :]
            owned = owned_on_device(outputs, inputs, self._arrays) if on_device else owned_on_host(outputs)
        if mutated or out:
            write_back(results, mutated, out or ())
        return owned if out is None else list(out)

    def _as_sequel(self) -> Sequel | None:
        call = self._methods["forward"].sole_call
        return call and Sequel(call.partition.general, call.order)

    def _can_feed(self, sequel: Sequel) -> bool:
        call, wanted = self._methods["forward"].sole_call, (sequel.inputs[0].dtype.name, sequel.inputs[0].shape)
        return call is not None and [(port.dtype, port.shape) for port in call.partition.outputs] == [wanted]

    def _feed(self, inputs: Sequence[Array], sequel: Sequel) -> None:
        """Run `forward`, and `sequel` on its result. The caller holds the lock of an open program."""
        call = self._methods["forward"].sole_call
        assert call
        given = [inputs[number] for number in call.order]
        self._take_turn(lambda: call.partition.executable_for(given).feed(given, sequel.after))

    def _largest_shapes(self, method: str) -> list[tuple[int, ...]]:
        found = self._file.method(method)
        return [found.slots[slot].shape for slot in found.inputs]

    def _load(self, method: Method) -> None:
        interface = read_interface(self._file, method)
        loaded = self._methods[method.name] = (
            MixedMethod(self._file, method, interface, self._session)
            if method.foreign
            else DelegatedMethod(method, interface, self._session)
        )
        self._signatures[method.name] = signature_of(loaded.inputs, loaded.outputs)
        names = [parameter.name for parameter in loaded.inputs]
        self._callers[method.name] = Caller(method.name, interface or inferred_interface(method, names))

    def _check_devices(self, arrays: Sequence[Any]) -> None:
        for array in arrays:
            if isinstance(array, DeviceArray) and array._device is not self._session.device:
                array._check_alive()
                raise InputError(f"{array!r} is not on the program's device, {self.device_name}. Pass its `numpy()`")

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
