"""Failures of the driver, time-outs and interruptions end in an exception, and free what was held."""

import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from leaks import cycle, resident_bytes
from support import VKDELEGATE, assert_matches, exported_bytes
from vkdelegate.runtime import DeviceError, InputError, load
from vkdelegate.runtime.vulkan.api import api
from vkdelegate.runtime.vulkan.device import open_device

KINDS = (
    "Buffer CommandPool DescriptorPool DescriptorSetLayout Fence Image ImageView PipelineCache PipelineLayout "
    "ShaderModule"
)
PAIRS = {f"vkCreate{kind}": f"vkDestroy{kind}" for kind in KINDS.split()}
PAIRS |= {"vkAllocateMemory": "vkFreeMemory", "vkCreateComputePipelines": "vkDestroyPipeline"}
X = torch.randn(3, 8)


@pytest.fixture(scope="module")
def layer():
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4))
    data = exported_bytes(model, X)
    load(data).close()  # so that no test's failure strikes the checks of the driver instead
    return model, data


@pytest.fixture
def live_objects(monkeypatch):
    """A function that counts the Vulkan objects made since the test began and not yet destroyed."""
    gc.collect()
    live = Counter()

    def count(name, kind, step):
        real = getattr(api(), name)

        def call(*arguments):
            result = real(*arguments)
            live[kind] += 0 if result else step
            return result

        monkeypatch.setattr(api(), name, call)

    for create, destroy in PAIRS.items():
        count(create, create, 1)
        count(destroy, create, -1)

    def remaining():
        for thread in threading.enumerate():
            if "_drain" in thread.name:
                thread.join()
        assert live
        return +live

    return remaining


def fail_on_call(monkeypatch, name, number, result):
    real, calls = getattr(api(), name), itertools.count()
    monkeypatch.setattr(api(), name, lambda *arguments: result if next(calls) >= number else real(*arguments))


def test_a_failure_at_any_step_of_a_load(layer, live_objects):
    def attempt(name, number):
        with pytest.MonkeyPatch.context() as patch:
            fail_on_call(patch, name, number, api().VK_ERROR_OUT_OF_DEVICE_MEMORY)
            try:
                load(layer[1]).close()
            except DeviceError as error:
                return str(error)

    for name in ("vkCreateComputePipelines", "vkAllocateMemory", "vkCreateDescriptorPool", "vkQueueSubmit"):
        messages = list(itertools.takewhile(bool, (attempt(name, number) for number in itertools.count())))
        assert messages and all(open_device().adapter.name in text and "OUT_OF_DEVICE" in text for text in messages)
        assert name == "vkCreateDescriptorPool" or all("aten.linear" in text for text in messages)
        assert not live_objects()


def test_a_lost_device_closes_the_program_and_a_new_load_works(layer, live_objects):
    model, data = layer
    program = load(data)
    with pytest.MonkeyPatch.context() as patch:
        fail_on_call(patch, "vkQueueSubmit", 0, api().VK_ERROR_DEVICE_LOST)
        with pytest.raises(DeviceError, match=r"DEVICE_LOST.*aten\.linear") as caught:
            program.run(X.numpy())
    assert program.device_name in str(caught.value) and not live_objects()
    with pytest.raises(InputError, match="Load it again"):
        program.run(X.numpy())
    with load(data) as program:
        assert_matches(program.run(X.numpy()), model(X))


@pytest.fixture(scope="module")
def slow():
    def model(x):
        return x @ (x @ (x @ x))

    x = torch.randn(384, 384)
    return model, x, exported_bytes(model, x)


def test_a_time_out_frees_the_program_once_the_device_is_idle(slow, live_objects):
    with pytest.raises(DeviceError, match="timed out after 1e-06 s"):
        load(slow[2], timeout=1e-6).run(slow[1].numpy())
    assert not live_objects()


def test_an_interrupted_run_leaves_the_program_usable(slow, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x, data = slow
    with load(data) as program:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(api(), "vkWaitForFences", interrupt)
            patch.setattr(api(), "vkGetFenceStatus", interrupt)
            program.run(np.ones_like(x.numpy()))
        assert_matches(program.run(x.numpy()), model(x))


def test_ctrl_c_ends_the_command_cleanly(slow, tmp_path):
    (tmp_path / "slow.pte").write_bytes(slow[2])
    arguments = [*VKDELEGATE, "bench", "slow.pte", "--runs", "1000000"]
    environment = {**os.environ, "VKDELEGATE_CACHE": str(tmp_path)}
    # A shell starts its background jobs with Ctrl-C ignored, and a child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(arguments, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Building pipelines" in line)
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().strip() == "interrupted" and process.wait() == 130


@pytest.mark.parametrize("cycles", [10, pytest.param(1000, marks=pytest.mark.long)])
def test_cycles_of_load_run_and_close_leak_no_vulkan_object(layer, live_objects, cycles):
    cycle(layer[1], X.numpy(), cycles)
    assert not live_objects()


@pytest.mark.parametrize("cycles", [10, pytest.param(1000, marks=pytest.mark.long)])
def test_cycles_of_load_run_and_close_leak_no_memory(layer, monkeypatch, cycles):
    # In a process without the validation layers, whose own records grow with each cycle.
    monkeypatch.setenv("VKDELEGATE_VALIDATE", "0")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        before, after = (
            process.submit(cycle, layer[1], X.numpy(), count).result() for count in (max(cycles // 10, 2), cycles)
        )
    print(f"{after - before:,} bytes more after {cycles} cycles")
    assert after - before < 16 << 20


def test_weights_load_without_a_second_host_copy(tmp_path):
    model, x = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16))), torch.randn(1, 2048)
    (tmp_path / "model.pte").write_bytes(exported_bytes(model, x))
    load(tmp_path / "model.pte").close()
    before = resident_bytes()
    tracemalloc.start()
    with load(tmp_path / "model.pte") as program:
        heap, growth = tracemalloc.get_traced_memory()[1], resident_bytes() - before
        tracemalloc.stop()
        assert_matches(program.run(x.numpy()), model(x))
    # On a software device the one copy is itself host memory.
    assert heap < model[0].weight.nbytes and growth < 1.25 * sum(weight.nbytes for weight in model.parameters())


FORKING = """
import os, sys
import numpy as np
from vkdelegate.runtime import DeviceError, load

program, x = load(sys.argv[1]), np.ones((3, 8), np.float32)
if os.fork() == 0:
    for action in (lambda: load(sys.argv[1]), lambda: program.run(x), program.reset):
        try:
            action()
        except DeviceError as error:
            print(error, flush=True)
    program.close()
    os._exit(0)
assert os.wait()[1] == 0
print(program.run(x)[0].shape)
"""


def test_a_forked_child_is_told_so_at_once(layer, tmp_path):
    (tmp_path / "model.pte").write_bytes(layer[1])
    arguments = [sys.executable, "-c", FORKING, tmp_path / "model.pte"]
    *child, parent = subprocess.run(arguments, capture_output=True, text=True, timeout=120).stdout.splitlines()
    assert len(child) == 3 and all("forked" in line and "spawn" in line for line in child) and parent == "(3, 4)"
