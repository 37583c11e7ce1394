"""The two ways to run a method: by ourselves, or through ExecuTorch when it has other operators."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from vkdelegate.runtime.execution.arguments import as_array, as_input, solve_sizes
from vkdelegate.runtime.execution.device_arrays import DeviceArray
from vkdelegate.runtime.execution.executable import Array
from vkdelegate.runtime.execution.host_arrays import host_view
from vkdelegate.runtime.execution.partition import Partition
from vkdelegate.runtime.executorch import bridge
from vkdelegate.runtime.session import Session, graph_sources
from vkdelegate.runtime.signature import describe_method, parameters_of
from vkdelegate.runtime.wiring import check_wiring
from vkdelegate.serialization.dtypes import NUMPY_DTYPES
from vkdelegate.serialization.errors import DeviceError, InputError, ToolchainError, UnsupportedError
from vkdelegate.serialization.interface import Interface
from vkdelegate.serialization.numbers import NUMBER_OPERATORS
from vkdelegate.serialization.pte import Method, ProgramFile


class SoleCall(NamedTuple):
    """A partition that is all there is to a method."""

    partition: Partition
    order: list[int]  # for each of its inputs, which of the method's that is


class DelegatedMethod:
    """A method whose every instruction is a call to this delegate."""

    def __init__(self, method: Method, interface: Interface | None, session: Session) -> None:
        self._method = method
        sources = graph_sources(method)
        self.partitions = list(map(session.partition, sources))
        check_wiring(method, sources, self.partitions)
        ports = {
            slot: port
            for call, partition in zip(method.calls, self.partitions)
            if isinstance(partition, Partition)
            for slot, port in zip(call.arguments, (*partition.inputs, *partition.outputs))
        }
        self.inputs, self.outputs = parameters_of(method, interface, ports)
        # No plan of ours checks these: they are unused, returned as they are, fixed at export, or for an imported call.
        self._others = {slot: parameter for parameter, slot in zip(self.inputs, method.inputs) if slot not in ports}
        self._read = {slot for call in method.calls for slot in call.arguments}
        self._read.update(slot for number in method.numbers.values() for slot in number.operands)
        self._checked: dict[int, tuple[int, ...]] = {}
        written = dict(method.writes)
        self._results = [written.get(slot, slot) for slot in (*written, *method.outputs)]
        # An imported call has narrowed 64-bit results, which the method gives in their own dtypes.
        self._dtypes = [NUMPY_DTYPES.get(method.slots[slot].dtype or "") for slot in self._results]

    def run(self, given: Sequence[Any], on_device: bool) -> list[Any]:
        """The mutated inputs, and then the outputs. Those on the host last only until the next run."""
        if sole := self.sole_call:
            return sole.partition.run([given[number] for number in sole.order], on_device)
        method = self._method
        values = dict(zip(method.inputs, given))
        for slot, parameter in self._others.items():
            fixed = method.slots[slot].constant
            if method.slots[slot].dtype:
                values[slot] = as_input(values[slot], parameter)
                if self._checked.get(slot) != values[slot].shape:
                    solve_sizes([parameter], [values[slot]])
                    self._checked[slot] = values[slot].shape
            elif fixed is not None and slot not in self._read and not np.array_equal(values[slot], fixed):
                raise InputError(f"input '{parameter.name}' was fixed to {fixed} at export, but is {values[slot]!r}")

        for call, partition in zip(method.calls, self.partitions):
            count = partition.input_count
            inputs = [self._value(slot, values) for slot in call.arguments[:count]]
            if isinstance(partition, Partition):
                results = partition.run(inputs, on_device)
            else:
                results, on_device = partition.run(inputs), False
            # Equal calls share a partition, whose next run would overwrite these.
            is_shared = self.partitions.count(partition) > 1 and not on_device
            values.update(zip(call.arguments[count:], map(np.array, results) if is_shared else results))
        return [_as_result(self._value(slot, values), dtype) for slot, dtype in zip(self._results, self._dtypes)]

    @cached_property
    def sole_call(self) -> SoleCall | None:
        method = self._method
        if len(method.calls) != 1 or method.writes or not isinstance(partition := self.partitions[0], Partition):
            return None
        arguments, count = method.calls[0].arguments, partition.input_count
        if sorted(arguments[:count]) != sorted(method.inputs) or arguments[count:] != method.outputs:
            return None
        return SoleCall(partition, list(map(method.inputs.index, arguments[:count])))

    def _value(self, slot: int, values: Mapping[int, Any]) -> Any:
        if number := self._method.numbers.get(slot):
            return _compute(number.operator, [self._value(operand, values) for operand in number.operands])
        return values[slot] if slot in values else self._method.slots[slot].constant


def _as_result(value: Any, dtype: np.dtype[Any] | None) -> Any:
    is_ready = isinstance(value, DeviceArray) and dtype is not None and value.dtype == dtype
    return value if is_ready else np.asarray(host_view(value), dtype)


def _compute(operator: str, operands: Sequence[Any]) -> Any:
    is_on_tensor = operator.startswith("aten::")
    try:
        views = map(host_view, operands)
        return NUMBER_OPERATORS[operator](*(x if is_on_tensor else np.asarray(x).item() for x in views))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"the model cannot compute {operator} for these inputs: {error}") from error


class MixedMethod:
    """A method with CPU operators or other delegates, which ExecuTorch's runtime runs around ours."""

    sole_call = None

    def __init__(self, file: ProgramFile, method: Method, interface: Interface | None, session: Session) -> None:
        self._method, self._session = method, session
        self.inputs, self.outputs, _ = describe_method(method, interface)
        self._needs = ", ".join(dict.fromkeys(method.foreign))
        try:
            bridge.register()
        except ToolchainError as error:
            raise ToolchainError(
                f"'{method.name}' needs ExecuTorch's runtime for {self._needs}, but {error}"
            ) from error
        from executorch.runtime import Runtime, Verification

        # From a copy, because ExecuTorch would map the file, which may change.
        external = {"data_path": file.external_paths[0]} if file.external_paths else {}
        self._load_program = partial(
            Runtime.get().load_program, bytes(file.data), verification=Verification.Minimal, **external
        )
        self._load()

    def _load(self) -> None:
        name = self._method.name
        try:
            with bridge.calling_for(self._session, name):
                program = self._load_program()
                self._loaded, self._program = program.load_method(name), program
        except MemoryError as error:
            raise DeviceError(
                f"ExecuTorch has no memory for the CPU's tensors in '{name}'. Export with smaller upper bounds"
            ) from error
        except RuntimeError as error:
            raise UnsupportedError(f"ExecuTorch cannot load '{name}', which needs {self._needs}: {error}") from error

    def reset(self) -> None:
        """ExecuTorch's own state resets only by loading again."""
        if self._method.keeps_state:
            self._load()

    def run(self, given: Sequence[Any], on_device: bool) -> list[Any]:
        """ExecuTorch's tensors are on the host, whatever `on_device` says."""
        arguments = list(given)
        for number, (parameter, slot) in enumerate(zip(self.inputs, self._method.inputs)):
            if self._method.slots[slot].dtype:
                array = as_array(given[number], parameter)
                solve_sizes([parameter], [array])
                arguments[number] = _to_torch(array, self._method.slots[slot].dim_order)
            elif isinstance(given[number], np.ndarray | np.generic):
                arguments[number] = given[number].item()
        self._session.weights.state.version += self._method.keeps_state
        try:
            with bridge.calling_for(self._session, self._method.name):
                return [np.asarray(host_view(output)) for output in self._loaded.execute(arguments)]
        except RuntimeError as error:
            raise InputError(f"ExecuTorch could not run {self._needs} on these inputs: {error}") from error


def _to_torch(array: Array, order: Sequence[int]) -> Any:
    import torch

    stored = np.array(array.transpose(order), order="C")
    is_bfloat = stored.dtype == NUMPY_DTYPES["bfloat16"]
    tensor = torch.from_numpy(stored.view(np.int16)).view(torch.bfloat16) if is_bfloat else torch.from_numpy(stored)
    # numpy gives an empty array strides of 0, on which ExecuTorch aborts.
    tensor = tensor if tensor.numel() else tensor.new_empty(tensor.shape)
    return tensor.permute(np.argsort(order).tolist())
