"""Paths that only some devices take, forced on whichever device is here."""

import gc
import multiprocessing
import os
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from torch import nn

from support import Traced, exported_bytes
from vkdelegate.runtime import DeviceError, load
from vkdelegate.runtime.execution import loaded_plan, loans, transfers, weights, workspace
from vkdelegate.runtime.execution.timing import time_dispatches, time_whole_plan
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.vulkan import memory
from vkdelegate.runtime.vulkan.api import api
from vkdelegate.runtime.vulkan.device import open_device
from vkdelegate.tools.workbench import open_bench


def model():
    return nn.Sequential(nn.Linear(40, 70), nn.LayerNorm(70), nn.Linear(70, 9))


@pytest.fixture
def discrete_memory(monkeypatch):
    def allocate(scope, sizes, placement):
        """As on a discrete GPU, where device memory is not mapped and host memory is not the device's."""
        regions = memory.allocate(scope, sizes, placement)
        if placement == memory.Placement.DEVICE:
            return [replace(region, host=np.empty(0, np.uint8)) for region in regions]
        return [replace(region, is_on_device=False) for region in regions]

    for module in (workspace, weights):
        monkeypatch.setattr(module, "allocate", allocate)
    monkeypatch.setattr(weights, "is_unified", lambda device: False)
    monkeypatch.setattr(loaded_plan, "_LARGEST_DIRECT_OUTPUT", 0)


def test_staged_transfers_and_split_submissions(discrete_memory, monkeypatch):
    monkeypatch.setattr(transfers, "_STAGING_BYTES", 4096)
    monkeypatch.setattr(open_device().adapter, "work_per_submission", 50_000)
    Traced(model(), torch.randn(50, 40)).check((torch.randn(50, 40),))


def test_timing_is_split_for_the_watchdog_as_a_run_is(monkeypatch):
    monkeypatch.setattr(open_device().adapter, "work_per_submission", 50_000)
    submissions, submit = [], api().vkQueueSubmit
    traced = Traced(model(), torch.randn(50, 40))
    with open_bench(traced.weights.__getitem__, Options()) as bench:
        loaded, inputs = bench.executable(traced.planner()), [traced.inputs[0].numpy()]
        monkeypatch.setattr(api(), "vkQueueSubmit", lambda *arguments: submissions.append(None) or submit(*arguments))
        loaded.run(inputs)
        in_a_run = len(submissions)
        time_dispatches(loaded, inputs, 0)
        time_whole_plan(loaded, inputs, 0)
    assert in_a_run > 1 and len(submissions) == 3 * in_a_run


def test_large_inputs_are_written_by_several_threads(monkeypatch):
    monkeypatch.setattr(transfers, "_BYTES_PER_THREAD", 1000)
    monkeypatch.setattr(transfers, "_THREADS", 3)
    Traced(model(), torch.randn(50, 40)).check((torch.randn(40, 50).T,), (torch.randn(50, 40),))


@pytest.fixture(scope="module")
def twice_and_same():
    def function(x):
        y = x * 2
        return y, y, x, x + 1

    return exported_bytes(function, torch.ones(1000))


def filled(number):
    return np.full(1000, number, np.float32)


def test_lent_outputs_belong_to_the_caller(discrete_memory, twice_and_same):
    with load(twice_and_same) as program:
        first = program.run(filled(1))
        assert not first[0].flags.owndata
        second = program.run(first[0])
        assert not any(np.shares_memory(a, b) for a, b in combinations((*first, *second), 2))
        view, tensor = first[0][::2], torch.from_numpy(second[3])
        del first, second
        kept = [program.run(filled(number))[0] for number in range(5)]
    gc.collect()
    assert (view == 2).all() and (tensor == 3).all()
    np.testing.assert_array_equal(kept, [filled(2 * number) for number in range(5)])


def test_dropped_outputs_are_used_again(discrete_memory, twice_and_same):
    addresses = set()
    with load(twice_and_same) as program:
        for number in range(6):
            result = program.run(filled(number))[3]
            assert (result == number + 1).all() and not result.flags.owndata
            addresses.add(result.ctypes.data)
    assert len(addresses) == 2


def test_a_dynamic_output_is_copied_from_the_device_only_when_it_is_large(discrete_memory, monkeypatch):
    monkeypatch.setattr(loaded_plan, "_LARGEST_DIRECT_OUTPUT", 400)
    length = ({0: torch.export.Dim("length", max=1000)},)
    with load(exported_bytes(lambda x: x * 2, torch.ones(9), dynamic=length)) as program:
        for size in (5, 1000, 100, 101, 5):
            (result,) = program.run(x := np.random.rand(size).astype(np.float32))
            assert (result == x * 2).all() and result.flags.owndata == (size <= 100)


def test_a_forked_process_keeps_its_outputs(discrete_memory, twice_and_same):
    def check_later():
        go.wait()
        os._exit(int((results[0] != 2).any()))

    context = multiprocessing.get_context("fork")
    go = context.Event()
    with load(twice_and_same) as program:
        results = program.run(filled(1))
        child = context.Process(target=check_later)
        child.start()
        results.clear()
        assert (program.run(filled(5))[0] == 10).all()
        go.set()
        child.join()
    assert child.exitcode == 0


def test_outputs_are_copied_if_the_driver_refuses_the_memory(discrete_memory, twice_and_same, monkeypatch):
    def refuse(*_):
        raise DeviceError("refused")

    monkeypatch.setattr(loans, "import_host_memory", refuse)
    with load(twice_and_same) as program:
        results = [program.run(filled(number))[0] for number in (1, 2)]
    np.testing.assert_array_equal(results, [filled(2), filled(4)])
