"""A loaded .pte."""

import threading
import weakref
from typing import Any

from numpy.typing import NDArray

from vkdelegate.runtime.methods import DelegatedMethod, MixedMethod
from vkdelegate.runtime.session import Session
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.pte import Method, ProgramFile, Source
from vkdelegate.shaders.toolchain import Progress


class Program:
    """A model on a Vulkan device. Make one with `load`. Threads may share it; their runs take turns."""

    def __init__(self, file: ProgramFile, device: int | str | None, progress: Progress | None) -> None:
        self._file = file
        self._session = Session(device, file.weight, progress)
        self._lock = threading.Lock()
        self._release = weakref.finalize(self, self._session.close)
        try:
            self._methods = {name: self._load(method) for name, method in file.methods.items()}
        except BaseException:
            self._release()
            raise

    @property
    def device_name(self) -> str:
        return self._session.device.adapter.name

    def run(self, *inputs: Any, method: str = "forward") -> list[NDArray[Any]]:
        """Run `method` on numpy arrays. The outputs are new arrays, in the order of the flattened result."""
        with self._lock:
            self._check_open()
            return self._methods[self._file.method(method).name].run(inputs)

    def reset(self) -> None:
        """Return every buffer that runs mutate to the value that it had at export."""
        with self._lock:
            self._check_open()
            self._session.weights.reset_state()
            # ExecuTorch's own state resets only by loading again.
            self._methods.update(
                {name: self._load(method) for name, method in self._file.methods.items() if method.foreign}
            )

    def close(self) -> None:
        """Free the device's memory. Closing twice does no harm."""
        with self._lock:
            self._methods.clear()
            self._release()

    def __enter__(self) -> "Program":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, method: Method) -> DelegatedMethod | MixedMethod:
        return (
            MixedMethod(self._file, method, self._session) if method.foreign else DelegatedMethod(method, self._session)
        )

    def _check_open(self) -> None:
        if not self._release.alive:
            raise InputError("the program is closed. Load it again")


def load(source: Source, *, device: int | str | None = None) -> Program:
    """Load a .pte from a path or from bytes.

    `device` is a device's number, or part of its name. By default a real GPU is preferred to a software one.
    """
    return Program(ProgramFile(source), device, None)
