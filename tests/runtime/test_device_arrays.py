"""Results that stay on the device."""

import gc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.export import Dim

from support import exported_bytes
from vkdelegate.runtime import DeviceArray, DeviceError, InputError, load
from vkdelegate.runtime.execution import device_arrays, executable, transfers, workspace
from vkdelegate.runtime.vulkan import device, memory
from vkdelegate.runtime.vulkan.api import api

LENGTH = {0: Dim("length", min=0, max=400_000)}


@pytest.fixture(scope="module")
def doubling():
    return exported_bytes(lambda x: x * 2, torch.ones(9), dynamic=[LENGTH])


@pytest.fixture(scope="module")
def adding():
    def function(total, x):
        y = total.add_(x) > 3
        return y, y, x

    return exported_bytes(function, torch.ones(9), torch.ones(9), dynamic=[LENGTH, LENGTH])


@pytest.fixture(params=["unified", "discrete"])
def any_memory(request, monkeypatch):
    def allocate(scope, sizes, placement):
        regions = memory.allocate(scope, sizes, placement)
        change = {"host": np.empty(0, np.uint8)} if placement == memory.Placement.DEVICE else {"is_on_device": False}
        return [replace(region, **change) for region in regions]

    if request.param == "discrete":
        for module in (workspace, device_arrays):
            monkeypatch.setattr(module, "allocate", allocate)


@pytest.fixture
def calls(monkeypatch):
    """How often the driver is asked to submit, allocate and free."""
    counts = Counter()
    for name in ("vkQueueSubmit", "vkAllocateMemory", "vkFreeMemory"):
        function = getattr(api(), name)
        monkeypatch.setattr(api(), name, lambda *given, n=name, f=function: counts.update([n]) or f(*given))
    return counts


def numbers(count):
    return np.arange(count, dtype=np.float32)


def test_arrays_outlive_later_runs_and_their_program(doubling, any_memory):
    sizes = (5, 0, 300_000, 5, 20_000, 1)
    with load(doubling) as program:
        arrays = [program(numbers(size) + n, on_device=True) for n, size in enumerate(sizes)]
        np.testing.assert_array_equal(program(arrays[2]), 4 * (numbers(300_000) + 2))
    for n, (size, array) in enumerate(zip(sizes, arrays)):
        assert isinstance(array, DeviceArray) and (array.shape, array.dtype) == ((size,), np.float32)
        np.testing.assert_array_equal(array.numpy(), 2 * (numbers(size) + n), strict=True)
        np.testing.assert_array_equal(np.asarray(array, np.float64), array.numpy())


def test_chained_programs_make_no_host_copy_and_no_further_submission(doubling, any_memory, calls, monkeypatch):
    with load(doubling) as first, load(doubling) as second:
        array = second(first(first(numbers(50_000), on_device=True), on_device=True), on_device=True)
        with monkeypatch.context() as patch:
            for owner, name in ((executable, "copy_on_host"), (transfers.Transfers, "read"), (DeviceArray, "numpy")):
                patch.setattr(owner, name, None)
            calls.clear()
            array = second(first(array, on_device=True), on_device=True)
            assert calls == {"vkQueueSubmit": 2}
    np.testing.assert_array_equal(array, 32 * numbers(50_000))


def test_arrays_are_mutated_filled_and_converted(doubling, adding, any_memory):
    with load(doubling) as double, load(adding) as add:
        total, x = double(numbers(3), on_device=True), double(np.ones(3), on_device=True)
        above, again, same = add(total, x, on_device=True)
        assert above is not again and same is not x
        add(same, numbers(3))
        np.testing.assert_equal(
            [y.numpy() for y in (total, again, x, same)], [[2, 4, 6], [0, 1, 1], [2] * 3, [2, 3, 4]]
        )
        np.testing.assert_array_equal(double(above), [0, 2, 2])
        assert double.run(total, out=[total])[0] is total
        np.testing.assert_array_equal(total, [4, 8, 12])
        with pytest.raises(InputError, match="shares memory"):
            add(total, total)
        with pytest.raises(InputError, match="must be 3 to agree"):
            add(total, double(numbers(4), on_device=True))


def test_loops_and_sizes_from_data(doubling, any_memory):
    def function(x):
        (y,) = torch.while_loop(lambda y: y.max() < 100, lambda y: (y * 3,), (x,))
        return y[y > 0]

    with load(doubling) as double, load(exported_bytes(function, torch.ones(3))) as program:
        result = program(double(np.array([1.0, -1.0, 2.0]), on_device=True), on_device=True)
    np.testing.assert_array_equal(result.numpy(), np.float32([54, 108]), strict=True)


@pytest.mark.tooling
def test_a_program_with_cpu_operators_takes_and_gives_them_too(doubling):
    with load(doubling) as double, load(exported_bytes(lambda x: (x + 1).double().sin(), torch.ones(3))) as mixed:
        result = mixed(double(numbers(3), on_device=True), on_device=True)
    np.testing.assert_allclose(result.numpy(), np.sin([1, 3, 5]))


def test_a_thousand_arrays_leak_nothing(doubling, calls, any_memory):
    with load(doubling) as program:
        program(numbers(1))
        loaded = calls["vkAllocateMemory"]
        kept = [program(numbers(1 + n % 3 * 100) + n, on_device=True) for n in range(1000)]
        assert [array.numpy()[0] for array in kept] == list(range(0, 2000, 2))
        large = [program(numbers(300_000), on_device=True) for _ in range(20)]
        made = calls["vkAllocateMemory"] - loaded
        assert made < 30
        del kept, large[1:]
        assert calls["vkAllocateMemory"] - calls["vkFreeMemory"] < loaded + made / 2
    large.clear()
    gc.collect()
    assert calls["vkAllocateMemory"] == calls["vkFreeMemory"]


def test_an_array_of_another_or_a_lost_device_is_refused(doubling, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(device, "_open_devices", {})
        with load(doubling) as elsewhere:
            array = elsewhere(numbers(3), on_device=True)
            other_device = device.open_device()
    with load(doubling) as program:
        with pytest.raises(InputError, match="not on the program's device"):
            program(array)
        other_device.is_lost = True
        for use in (DeviceArray.numpy, np.asarray, program):
            with pytest.raises(DeviceError, match="is gone: its device was lost"):
                use(array)
        np.testing.assert_array_equal(program(numbers(3)), [0, 2, 4])
