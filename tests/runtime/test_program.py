import gc
import os
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from support import assert_matches, check_export, exported_bytes, to_numpy
from vkdelegate.compiler import binaries, planner
from vkdelegate.runtime import DeviceError, FormatError, InputError, UnsupportedError, load
from vkdelegate.runtime.vulkan import pipelines
from vkdelegate.runtime.vulkan.api import api
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.shaders.reflection import reflect
from vkdelegate.shaders.toolchain import Toolchain


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 16), nn.Linear(16, 4)

    def forward(self, ids, weights):
        return self.head(self.table(ids) * weights[..., None]).softmax(1)


def tagger_inputs(length):
    return torch.randint(0, 50, (2, length)), torch.rand(2, length)


@pytest.fixture(scope="module")
def tagger():
    model, length = Tagger().eval(), Dim("length", max=64)
    return model, exported_bytes(model, *tagger_inputs(5), dynamic=({1: length}, {1: length}))


@pytest.fixture
def program(tagger):
    with load(tagger[1]) as loaded:
        yield loaded


def check_run(program, model, length):
    inputs = tagger_inputs(length)
    assert_matches(program.run(*map(to_numpy, inputs)), model(*inputs))


def test_a_new_size_compiles_nothing_and_a_known_one_is_only_replayed(program, tagger, monkeypatch):
    monkeypatch.setattr(Toolchain, "compile", None)
    for name in ("vkCreateComputePipelines", "vkAllocateMemory"):
        monkeypatch.setattr(api(), name, None)
    for length in (17, 1, 64):
        check_run(program, tagger[0], length)
    monkeypatch.setattr(api(), "vkBeginCommandBuffer", None)
    for length in (1, 17, 64):
        check_run(program, tagger[0], length)


IDS, WEIGHTS = np.zeros((2, 3), np.int64), np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    "inputs,message",
    [
        ((IDS,), r"takes 2 input\(s\) \(ids, weights\), but got 1"),
        ((IDS[0], WEIGHTS), r"'ids' must be int64\[2, 1..64\], but is int64\[3\]"),
        ((IDS[:1], WEIGHTS), r"'ids' must be int64\[2, 1..64\], but is int64\[1, 3\]"),
        ((WEIGHTS / 2, WEIGHTS), r"'ids' must be int64\[2, 1..64\], but is float32\[2, 3\], .* change its value 0.5"),
        ((IDS, WEIGHTS[:, :2]), r"size 2 must be 3 to agree with 'ids'|size 3 must be 2 to agree with 'weights'"),
        ((np.zeros((2, 65), np.int64), np.ones((2, 65), np.float32)), r"1..64\], but is \w+\[2, 65\]. Export with"),
        (("text", WEIGHTS), "'ids' must be .* Pass a numpy array"),
        ((IDS + 50, WEIGHTS), "index is out of range"),
        ((IDS - 1, WEIGHTS), "index is out of range"),
        ((IDS + 2**32, WEIGHTS), "index is out of range"),
    ],
)
def test_bad_input_is_named_and_leaves_the_program_usable(program, tagger, inputs, message):
    with pytest.raises(InputError, match=message):
        program.run(*inputs)
    check_run(program, tagger[0], 3)


@pytest.mark.parametrize("operator", [lambda x, i: x.gather(0, i), lambda x, i: x.scatter(0, i, 1.0)])
def test_gather_and_scatter_check_their_indices(operator):
    x, index = torch.randn(4), torch.tensor([3, 0])
    with load(exported_bytes(operator, x, index)) as program:
        with pytest.raises(InputError, match="index is out of range"):
            program.run(x.numpy(), np.array([1, 4]))
        assert_matches(program.run(x.numpy(), index.numpy()), operator(x, index))


def test_any_memory_order_gives_the_same_result(program):
    ids, weights = map(to_numpy, tagger_inputs(6))
    (clean,) = program.run(ids, weights)
    np.testing.assert_array_equal(program.run(np.asfortranarray(ids), weights.astype(">f4"))[0], clean)
    strided = np.broadcast_to(weights.astype(np.float64).repeat(2, 1)[:, ::2], weights.shape)
    np.testing.assert_array_equal(program.run(ids.astype(np.int32), strided)[0], clean)


def test_outputs_belong_to_the_caller_and_runs_give_equal_bits(tagger):
    inputs = list(map(to_numpy, tagger_inputs(9)))
    with load(tagger[1]) as program:
        (first,) = program.run(*inputs)
        assert {program.run(*inputs)[0].tobytes() for _ in range(50)} == {first.tobytes()}
        kept = first.copy()
        program.run(*map(to_numpy, tagger_inputs(9)))
    np.testing.assert_array_equal(first, kept)
    assert first.flags.owndata and first.flags.writeable


def test_threads_share_a_program(program, tagger):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda length: check_run(program, tagger[0], length), range(1, 25)))


def test_closed_program_unknown_method_and_unknown_device(tagger):
    program = load(tagger[1])
    with pytest.raises(InputError, match=r"no method 'decode'\. It has: forward"):
        program.run(method="decode")
    program.close()
    program.close()
    with pytest.raises(InputError, match="closed"):
        program.run(IDS, WEIGHTS)
    with pytest.raises(DeviceError, match=r"no Vulkan device 'abacus'.* 0: "):
        load(tagger[1], device="abacus")


def test_out_reuses_the_arrays_of_an_earlier_run(program, tagger):
    outputs, inputs = program.run(IDS, WEIGHTS), tagger_inputs(3)
    assert program.run(*map(to_numpy, inputs), out=outputs)[0] is outputs[0]
    assert_matches(outputs, tagger[0](*inputs))
    with pytest.raises(InputError, match=r"out\[0\] must be a writable array of float32\[2, 2, 4\]"):
        program.run(IDS[:, :2], WEIGHTS[:, :2], out=outputs)


def test_files_that_are_not_programs(tagger, tmp_path):
    with pytest.raises(FormatError, match=r"cannot read .*missing\.pte"):
        load(tmp_path / "missing.pte")
    (tmp_path / "empty.pte").touch()
    for source in (tmp_path / "empty.pte", b"PK\x03\x04 not a program"):
        with pytest.raises(FormatError, match="not an ExecuTorch program"):
            load(source)
    for size in (20, 300, len(tagger[1]) - 1):
        with pytest.raises(FormatError, match="truncated or damaged"):
            load(tagger[1][:size])


def test_a_second_load_compiles_nothing_and_a_damaged_cache_does_no_harm(tagger, tmp_path, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path))
    load(tagger[1]).close()
    entries = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"spirv", "plans", "pipelines"} <= {path.parent.name for path in entries}
    with monkeypatch.context() as patch:
        patch.setattr(Toolchain, "_run", None)
        load(tagger[1]).close()
    for path in entries:
        os.truncate(path, path.stat().st_size // 2)
    with load(tagger[1]) as program:
        check_run(program, tagger[0], 4)


@pytest.fixture
def cold_builds(tagger, tmp_path, monkeypatch):
    """The shaders that get a pipeline, with an empty cache."""
    load(tagger[1]).close()  # which checks the driver, once in a process
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path))
    built, create = queue.SimpleQueue(), pipelines.create_pipeline
    monkeypatch.setattr(pipelines, "create_pipeline", lambda *args: built.put(args[1]) or create(*args))
    return built


def test_a_cold_load_builds_each_pipeline_once_and_before_its_plan_is_whole(tagger, cold_builds, monkeypatch):
    needs_of = planner.needs_of

    def after_the_pipelines(plan, target):
        assert {cold_builds.get(timeout=60) for _ in plan.shaders} == set(plan.shaders)
        return needs_of(plan, target)

    monkeypatch.setattr(planner, "needs_of", after_the_pipelines)
    with load(tagger[1]) as program:
        assert cold_builds.empty()
        check_run(program, tagger[0], 64)


def test_a_shader_beyond_the_limits_never_reaches_the_driver(tagger, cold_builds, monkeypatch):
    monkeypatch.setattr(binaries, "_reflected", lambda spirv: replace(reflect(spirv), shared_bytes=1 << 30))
    with pytest.raises(UnsupportedError, match="1,073,741,824 bytes"):
        load(tagger[1])
    assert cold_builds.empty()


def test_python_does_no_work_for_each_dispatch():
    def calls_in_a_run(layers):
        x = torch.randn(4, 8)
        with load(exported_bytes(nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))), x)) as program:
            array, events = x.numpy(), []
            program.run(array)
            gc.collect()
            sys.setprofile(lambda frame, event, _: events.append(event) if event == "call" else None)
            program.run(array)
            sys.setprofile(None)
        return len(events)

    assert calls_in_a_run(1) == calls_in_a_run(12) > 0


def test_unused_repeated_and_passed_through_values():
    check_export(lambda a, unused, b: (a, a + b, a + b, torch.ones(2), b.shape[0]), *(torch.randn(3) for _ in range(3)))


def test_integers_in_and_out():
    def model(x, count):
        return x * count, x.shape[0] + 1

    dynamic = ({0: Dim("rows", max=9)}, Dim.DYNAMIC)
    check_export(model, torch.randn(4, 2), 5, dynamic=dynamic, also=[(torch.randn(7, 2), 11)])


def test_numbers_from_tensors_and_sizes_are_computed_on_the_device():
    def model(x, count, limit):
        rows, bound = x.shape[0], limit.item()
        scaled = x / torch.sym_sqrt(rows) + rows**-0.5
        return scaled, x.clamp(-1, bound / 2), count + count.item() * 2**33, torch.full((rows,), bound), x > 1 / rows

    def inputs(rows):
        return torch.randn(rows), torch.tensor(rows), torch.rand(1)

    data = exported_bytes(model, *inputs(4), dynamic=({0: Dim("rows", max=9)}, None, None))
    assert not ProgramFile(data).methods["forward"].foreign
    with load(data) as program:
        for arguments in map(inputs, (2, 9)):
            assert_matches(program.run(*map(to_numpy, arguments)), model(*arguments))


def bounded(position):
    number = position.item()
    torch._check(number >= 1)
    torch._check(number <= 3)
    return number


def overwritten_after_item(x, scale, _position):
    copy = scale.clone()
    number = copy.item()
    return copy.add_(1), x * number


ITEM_USES = {
    "returned": lambda x, scale, position: (x.sum().item(), x.argmax().item(), (scale > 0.5).item()),
    "computed": lambda x, scale, position: (scale.item() * 2 + 1, position.item() * 2**40, position.item() > 2),
    "argument": lambda x, scale, position: (
        torch.add(x, x, alpha=scale.item()),
        nn.functional.elu(x, scale.item()),
        torch.constant_pad_nd(x, (1, 1), -scale.item()),
        x * (scale > 0.5).item(),
    ),
    "index": lambda x, scale, position: (x[position.item()], x[:, -position.item()]),
    "slice": lambda x, scale, position: (x.narrow(0, bounded(position), 2), x[: bounded(position + 0)].sum(0)),
    "overwritten": overwritten_after_item,
}


@pytest.mark.parametrize("use", ITEM_USES)
def test_item_needs_no_cpu_operator(use, caplog):
    runs = [(torch.randn(5, 6), torch.tensor(scale), torch.tensor(at)) for scale, at in ((0.3, 2), (0.7, 3))]
    data = exported_bytes(ITEM_USES[use], *runs[0])
    assert not ProgramFile(data).methods["forward"].foreign and "CPU" not in caplog.text
    with load(data) as program:
        for arguments in runs:
            assert_matches(program.run(*map(to_numpy, arguments)), ITEM_USES[use](*arguments))


def test_item_of_a_counter_places_a_write_to_state():
    class Log(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("position", torch.tensor(1))
            self.register_buffer("rows", torch.zeros(4, 3))

        def forward(self, x):
            self.rows.narrow(0, bounded(self.position), 1).copy_(x)
            self.position.add_(1)
            return self.rows.cumsum(0)

    data, eager = exported_bytes(Log(), torch.randn(1, 3)), Log()
    assert not ProgramFile(data).methods["forward"].foreign
    with load(data) as program:
        for x in torch.randn(3, 1, 3):
            assert_matches(program.run(x.numpy()), eager(x))
        with pytest.raises(InputError, match="4"):
            program.run(x.numpy())


def test_channels_last_input():
    check_export(nn.Conv2d(8, 8, 3), torch.randn(2, 8, 6, 5).contiguous(memory_format=torch.channels_last))


def test_new_memory_holds_no_trace_of_an_earlier_model():
    x = torch.full((5, 9), 1e30)
    check_export(nn.Linear(9, 7), x)
    layer = nn.Linear(9, 7, bias=False)
    nn.init.zeros_(layer.weight)
    with load(exported_bytes(layer, x)) as program:
        assert not program.run(x.numpy())[0].any()


def test_out_may_be_an_input_that_is_also_returned():
    a, b = np.float32([1, 2]), np.float32([10, 20])
    with load(exported_bytes(lambda a, b: (a + b, b), torch.ones(2), torch.ones(2))) as program:
        total, returned = program.run(a, b, out=[b, np.empty_like(b)])
        assert (total.tolist(), returned.tolist()) == ([11, 22], [10, 20])
        with pytest.raises(InputError, match=r"out\[0\] and out\[1\] share memory"):
            program.run(a, b, out=[b, b])


def test_a_mutated_input_that_another_input_aliases_is_refused():
    x = np.ones(3, np.float32)
    with load(exported_bytes(lambda x, y: x.add_(1) + y, torch.ones(2), torch.ones(2))) as program:
        with pytest.raises(InputError, match="changes input 0, which shares memory with input 1"):
            program.run(x[:2], x[1:])
        assert x.tolist() == [1, 1, 1]


def test_a_bound_beyond_the_device_is_an_error_at_load():
    data = exported_bytes(torch.relu, torch.ones(3), dynamic=[{0: Dim("rows", max=2**30)}])
    assert not ProgramFile(data).methods["forward"].foreign
    with pytest.raises(UnsupportedError, match="smaller shapes"):
        load(data, profile="minimum")
