"""What a trace assumes, and what a model checks, holds in every run that gives a result."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch import nn
from torch.export import Dim, ShapesCollection

from support import Function, assert_matches, check_export, exported_bytes, load_stored, to_numpy
from vkdelegate.backend import ExportError, export
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.runtime import InputError, load
from vkdelegate.serialization.pte import ProgramFile

ANY = {0: Dim.AUTO(max=32)}


def run(program, *inputs):
    return program.run(*map(to_numpy, inputs))


def lowered(program):
    return to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner(targets=None)]).to_executorch().buffer


def test_examples_that_alias_are_separate_inputs(tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.tensor([2.0, 3]))

        def forward(self, x, rest):
            return x - rest["y"], rest["view"] * self.scale + rest["own"]

    model, example, shapes = Scaled(), torch.ones(2), ShapesCollection()
    export(model, (example, {"y": example, "view": example[:], "own": model.scale}), tmp_path / "model.pte")
    x, y, view, own = torch.randn(4, 2)
    with load(tmp_path / "model.pte") as program:
        assert_matches(run(program, x, y, view, own), model(x, {"y": y, "view": view, "own": own}))

    shapes[example] = {0: Dim("rows", max=9)}
    export(Function(torch.sub), (example, example), tmp_path / "model.pte", dynamic_shapes=shapes)
    with load(tmp_path / "model.pte") as program:
        assert program.run([5, 5, 5], [1, 2, 3])[0].tolist() == [4, 3, 2]


def test_a_program_that_was_traced_with_one_tensor_twice_is_refused():
    example = torch.ones(2)
    with pytest.raises(ExportError, match="'inputs_0' and 'inputs_1' were traced with the same tensor"):
        lowered(torch.export.export(Function(torch.sub), (example, example)))


def in_fours(x):
    return x.reshape(-1, 4).sum(1)


def through_a_saved_file(program, folder):
    torch.export.save(program, folder / "model.pt2")
    return lowered(torch.export.load(folder / "model.pt2"))


ROUTES = {
    "export": lambda program, folder: exported_bytes(in_fours, torch.randn(8), dynamic=[ANY], targets=()),
    "saved": through_a_saved_file,
    "to_backend": lambda program, folder: to_edge(program).to_backend(VulkanPartitioner()).to_executorch().buffer,
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_guard_of_a_reshape(route, tmp_path):
    data = ROUTES[route](torch.export.export(Function(in_fours), (torch.randn(8),), dynamic_shapes=((ANY,),)), tmp_path)
    with (load_stored if route == "export" else load)(data) as program:
        with pytest.raises(InputError, match=r"requires .*inputs_0.shape\[0\] % 4.* == 0, but .* is float32\[10\]"):
            run(program, torch.randn(10))
        assert_matches(run(program, x := torch.randn(12)), in_fours(x))


def not_six(x, y):
    torch._check(x.shape[0] != 6)
    return x + y.sum()


GUARDS = {
    "an unused input": (lambda x, y: x * 2 if x.shape[0] > y.shape[0] else x, (9, 4), (4, 9)),
    "torch._check": (not_six, (7, 7), (6, 7)),
    "floats": (lambda x, y: x + y.sum() if x.shape[0] ** 0.5 > 2.5 else x, (7, 3), (6, 3)),
}


@pytest.mark.parametrize("name", GUARDS)
def test_other_guards(name):
    model, good, bad = GUARDS[name]
    with load(exported_bytes(model, torch.randn(8), torch.randn(5), dynamic=[ANY, ANY])) as program:
        with pytest.raises(InputError, match=r"requires|must be"):
            run(program, *map(torch.randn, bad))
        assert_matches(run(program, *(inputs := list(map(torch.randn, good)))), model(*inputs))


def test_guards_about_strides_refuse_nothing():
    model, sides = nn.Sequential(nn.Conv2d(2, 3, 3, 2), nn.Flatten(2)), {2: Dim.AUTO(max=40), 3: Dim.AUTO(max=40)}
    check_export(model, torch.randn(1, 2, 9, 14), dynamic=(sides,), also=[(torch.randn(1, 2, 3, n),) for n in (4, 9)])


def test_checks_of_data():
    def model(x, count):
        torch._assert_async((x > -9).all(), "x is too low")
        torch._assert_async((x < 9).all())
        torch._check(count.item() <= 3)
        return x * count.item()

    data = exported_bytes(model, torch.ones(2), torch.tensor(2))
    method = ProgramFile(data).methods["forward"]
    assert not method.foreign and len(method.calls) == 1
    with load(data) as program:
        for x, count, message in (
            ([-10, 8.5], 2, "x is too low"),
            ([10, 1], 2, "_assert_async"),
            ([1, 1], 4, r"inputs_1.item\(\) <= 3"),
        ):
            with pytest.raises(InputError, match=message):
                program.run(np.float32(x), count)
        assert program.run(np.float32([1, 2]), 3)[0].tolist() == [3, 6]


@pytest.mark.skipif(torch.__version__ < "2.12", reason="this torch cannot trace such checks")
def test_checks_of_a_float_and_a_bool():
    def model(x):
        torch._check(x.sum().item() > 0)
        torch._check((x != 5).all().item())
        return x + 1

    with load(exported_bytes(model, torch.ones(2))) as program:
        with pytest.raises(InputError, match=r"sum_1.item\(\) > 0"):
            program.run([-1, -1])
        with pytest.raises(InputError, match=r"all_1.item\(\)"):
            program.run([5, 1])
        assert program.run([1, 2])[0].tolist() == [2, 3]


def test_a_window_at_a_position_from_data_runs_alone():
    def model(x, at):
        start = at.item()
        torch._check(start >= 0)
        torch._check(start + x.shape[0] <= 16)
        return torch.arange(16.0).narrow(0, start, x.shape[0]) + x

    data = exported_bytes(model, torch.randn(4), torch.tensor(2), dynamic=[{0: Dim("rows", max=16)}, None])
    assert not ProgramFile(data).methods["forward"].foreign
    with load(data) as program:
        for rows, at in ((4, 2), (9, 7), (16, 0)):
            assert_matches(run(program, *(inputs := (torch.randn(rows), torch.tensor(at)))), model(*inputs))
        with pytest.raises(InputError, match=r"requires .*inputs_1.item\(\).* <= 16"):
            run(program, torch.randn(9), torch.tensor(8))


@pytest.mark.parametrize("model", [lambda x: x * 2 if x.shape[0] > 1 else x + 1, lambda x: x[:2] * 2])
def test_a_size_of_one_is_refused_where_the_trace_does_not_hold(model, caplog):
    with load(exported_bytes(model, torch.ones(4), dynamic=[{0: Dim("rows", min=1, max=9)}])) as program:
        assert "does not hold where inputs_0.shape[0] is 1" in caplog.text
        with pytest.raises(InputError, match=r"must be float32\[2..9\]"):
            run(program, torch.ones(1))


def test_a_size_of_zero():
    def model(x, y):
        return F.linear(x, y), x.sum(0), torch.cat([x, y]).softmax(0), x.T @ x

    sizes = [{0: Dim(name, min=0, max=9)} for name in "xy"]
    data = exported_bytes(model, torch.randn(3, 8), torch.randn(4, 8), dynamic=sizes, targets=())
    with load_stored(data) as program:
        for rows in ((0, 2), (5, 0), (0, 0), (1, 9)):
            inputs = [torch.randn(count, 8) for count in rows]
            assert_matches(run(program, *inputs), model(*inputs))


def test_a_size_of_zero_is_refused_where_pytorch_refuses_it():
    data = exported_bytes(lambda x: x.amax(0), torch.randn(3), dynamic=[{0: Dim("rows", min=0, max=9)}])
    with load(data) as program, pytest.raises(InputError, match=r"1\.\.9"):
        run(program, torch.randn(0))


@pytest.mark.parametrize("size", [Dim.AUTO, Dim("rows")], ids=["auto", "named"])
def test_a_size_without_a_bound_is_refused(size):
    with pytest.raises(ExportError, match=r"axis 0 of the input 'inputs_0'.*no upper bound.*max="):
        exported_bytes(torch.relu, torch.randn(3), dynamic=[{0: size}])


@pytest.mark.tooling
def test_checks_are_made_where_nothing_else_runs_on_the_gpu():
    def model(x):
        torch._assert_async((y := x.sin())[0] > 0, "the sine is negative")
        return y if x.shape[0] % 2 else y.cos()

    with load(exported_bytes(model, torch.ones(5).double(), dynamic=[ANY])) as program:
        for x, message in ((-torch.ones(5), "the sine is negative"), (torch.ones(4), "% 2")):
            with pytest.raises(InputError, match=message):
                run(program, x.double())
        assert_matches(run(program, x := torch.ones(3).double()), model(x))


def test_a_convolutions_batch_keeps_its_bound_whichever_library_the_cpu_would_use():
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 1), torch.nn.Conv2d(16, 8, 3))
    batch, threads = ({0: Dim("batch", max=32)},), torch.get_num_threads()
    torch.set_num_threads(1)  # with more, oneDNN takes every batch
    try:
        check_export(model, torch.randn(2, 8, 6, 6), dynamic=batch, also=[(torch.randn(32, 8, 6, 6),)])
    finally:
        torch.set_num_threads(threads)
