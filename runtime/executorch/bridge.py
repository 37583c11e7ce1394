"""Serves this backend's calls inside ExecuTorch's own runtime."""

import atexit
import ctypes
import itertools
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import POINTER, c_bool, c_int32, c_int64, c_size_t, c_ssize_t, c_uint8, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkdelegate.runtime.execution.executable import Array
from vkdelegate.runtime.execution.partition import Partition
from vkdelegate.runtime.executorch.bridge_build import load_bridge
from vkdelegate.runtime.imported import ImportedPartition
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.session import Session, graph_source
from vkdelegate.serialization.dtypes import NUMPY_DTYPES
from vkdelegate.serialization.errors import FormatError, InputError, UnsupportedError
from vkdelegate.serialization.graph import BACKEND_ID, EXECUTORCH_BACKEND_ID
from vkdelegate.serialization.pte import SCALAR_TYPES

_log = logging.getLogger("vkdelegate")
_NAMES = [ctypes.create_string_buffer(name.encode()) for name in (BACKEND_ID, EXECUTORCH_BACKEND_ID)]
_Open = ctypes.CFUNCTYPE(c_ssize_t, c_void_p, c_size_t, c_void_p)
_Run = ctypes.CFUNCTYPE(c_bool, c_ssize_t, POINTER(c_void_p), c_size_t)
_Close = ctypes.CFUNCTYPE(None, c_ssize_t)
_Receive = ctypes.CFUNCTYPE(None, c_void_p, c_size_t)


class _ValueView(ctypes.Structure):
    _fields_ = (
        ("scalar_type", c_int32),
        ("rank", c_int32),
        ("sizes", POINTER(c_int32)),
        ("dim_order", POINTER(c_uint8)),
        ("data", c_void_p),
        ("integer", c_int64),
    )


@dataclass
class _Caller:
    """One of our own programs that is calling into ExecuTorch."""

    session: Session
    method: str
    opened: int = 0
    error: BaseException | None = None


_caller: ContextVar[_Caller | None] = ContextVar("caller", default=None)


@contextmanager
def calling_for(session: Session, method: str) -> Iterator[None]:
    """Inside, delegates join `session`, and their exceptions pass through ExecuTorch unchanged."""
    caller = _Caller(session, method)
    token = _caller.set(caller)
    try:
        yield
    except RuntimeError:
        if caller.error:
            raise caller.error from None
        raise
    finally:
        _caller.reset(token)


def _report(error: BaseException) -> None:
    if caller := _caller.get():
        caller.error = error
    else:
        _log.error("%s", error)


class _Backend:
    def __init__(self) -> None:
        self._library = load_bridge()
        self._library.register_as.restype = self._library.resize_value.restype = c_bool
        self._library.has_backend.restype = c_bool
        self._lock = threading.RLock()
        self._handles = itertools.count(1)
        self._partitions: dict[int, Partition | ImportedPartition] = {}
        # For programs that ExecuTorch loaded by itself: their sessions, by the address of their named data.
        self._sessions: dict[int | None, Session] = {}
        self._owners: dict[int, int | None] = {}
        self._callbacks = _Open(self._open), _Run(self._run), _Close(self._close)
        self._library.set_callbacks(*self._callbacks)
        if not self._library.register_as(_NAMES[0]):
            raise UnsupportedError(f"ExecuTorch refused to register the backend {BACKEND_ID}")
        if not self._library.has_backend(_NAMES[1]):
            self._library.register_as(_NAMES[1])
        # ExecuTorch may free a program after Python has shut down.
        atexit.register(self._library.set_callbacks, None, None, None)

    def _open(self, payload: int, size: int, named_data: int | None) -> int:
        handle = next(self._handles)
        try:
            data, caller = memoryview(ctypes.string_at(payload, size)), _caller.get()
            backend = EXECUTORCH_BACKEND_ID if bytes(data[4:6]) == b"VH" else BACKEND_ID
            graph = graph_source(backend, data, f"{caller.method}/{caller.opened}" if caller else str(handle))
            if caller:
                caller.opened += 1
                self._partitions[handle] = caller.session.partition(graph)
                return handle
            with self._lock:
                if named_data not in self._sessions:
                    self._sessions[named_data] = Session(lambda key: self._weight(named_data, key), Options())
                self._owners[handle] = named_data
                self._partitions[handle] = self._sessions[named_data].partition(graph)
        except BaseException as error:
            _report(error)
            self._close(handle)
            return 0
        return handle

    def _close(self, handle: int) -> None:
        with self._lock:
            self._partitions.pop(handle, None)
            if handle in self._owners and (owner := self._owners.pop(handle)) not in self._owners.values():
                self._sessions.pop(owner).close()

    def _weight(self, named_data: int | None, key: str) -> memoryview:
        found: list[bytes] = []
        receive = _Receive(lambda data, size: found.append(ctypes.string_at(data, size)))
        self._library.read_named_data(c_void_p(named_data), key.encode(), receive)
        if not found:
            raise FormatError(f"the program lacks the data of weight {key}. Export it again")
        return memoryview(found[0])

    def _run(self, handle: int, arguments: Any, count: int) -> bool:
        try:
            with self._lock:
                self._execute(self._partitions[handle], [c_void_p(value) for value in arguments[:count]])
        except BaseException as error:
            _report(error)
            return False
        return True

    def _execute(self, partition: Partition | ImportedPartition, values: list[c_void_p]) -> None:
        inputs = partition.input_count
        results = partition.run([self._view(value) for value in values[:inputs]])
        for value, result in zip(values[inputs:], results, strict=True):
            if self._describe(value).scalar_type < 0:
                self._library.set_integer(value, c_int64(int(result)))
            elif self._library.resize_value(value, (c_int32 * result.ndim)(*result.shape), c_size_t(result.ndim)):
                self._view(value)[...] = result
            else:
                raise InputError(f"a result would have shape {list(result.shape)}, beyond its exported bounds")

    def _describe(self, value: c_void_p) -> _ValueView:
        view = _ValueView()
        self._library.view_value(value, ctypes.byref(view))
        return view

    def _view(self, value: c_void_p) -> Array:
        view = self._describe(value)
        if view.scalar_type < 0:
            return np.array(view.integer)
        dtype, order = NUMPY_DTYPES[SCALAR_TYPES[view.scalar_type]], view.dim_order[: view.rank]
        stored_shape = [view.sizes[axis] for axis in order]
        size = int(np.prod(stored_shape)) * dtype.itemsize
        memory = memoryview((c_uint8 * size).from_address(view.data) if size else bytearray())
        return np.ndarray(stored_shape, dtype, memory).transpose(np.argsort(order))


_registering = threading.Lock()
_backends: list[_Backend] = []


def register() -> None:
    """Let `executorch.runtime` run files that use this delegate, beside CPU kernels and other delegates.

    It serves files for ExecuTorch's own Vulkan backend too, unless that backend is present.
    The first call on a machine compiles a small C++ bridge. Later calls do nothing.
    """
    with _registering:
        if not _backends:
            _backends.append(_Backend())
