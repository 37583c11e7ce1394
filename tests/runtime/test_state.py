import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge_transform_and_lower
from torch import nn

from support import assert_matches, exported_bytes, to_numpy
from vkdelegate.backend import ExportError
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.runtime import InputError, load
from vkdelegate.serialization.pte import ProgramFile


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))
        self.register_buffer("history", torch.ones(3))

    def forward(self, x):
        before = self.total.flip(0)
        self.total.add_(x)
        self.history.copy_(self.history.roll(1) + before)
        return self.total * 2, before, self.history


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 48) for _ in range(2))
        for name in ("k0", "v0", "k1", "v1"):
            self.register_buffer(name, torch.zeros(1, 2, 8, 8))

    def forward(self, x, position):
        for number, layer in enumerate(self.layers):
            q, k, v = layer(x).view(1, 1, 3, 2, 8).permute(2, 0, 3, 1, 4)
            keys, values = getattr(self, f"k{number}"), getattr(self, f"v{number}")
            keys[:, :, position] = k
            values.index_copy_(2, position, v)
            x = x + F.scaled_dot_product_attention(q, keys, values, torch.arange(8) <= position[:, None]).reshape(1, 16)
        return x


class Scatters(nn.Module):
    """`latest` can change in place, even at a repeated index. `both` cannot, since its old contents are read."""

    def __init__(self):
        super().__init__()
        for name in ("latest", "both"):
            self.register_buffer(name, torch.randn(3, 8))

    def forward(self, x, index):
        before = self.both.sum(0)
        self.latest[index] = x
        self.both[index] = x
        return self.latest + before, self.both * 2


@pytest.mark.parametrize(
    "model,step",
    [
        (Scatters, lambda n: (torch.randn(3, 8), torch.tensor([n % 3, -1, n % 3]))),
        (Accumulator, lambda _: (torch.randn(3),)),
        (Decoder, lambda n: (torch.randn(1, 16), torch.tensor([n]))),
    ],
)
def test_state_lives_on_the_device_until_reset(model, step):
    model = model()
    data = exported_bytes(copy.deepcopy(model), *step(0))
    method = ProgramFile(data).methods["forward"]
    assert len(method.calls) == 1 and not method.foreign
    with load(data) as program, torch.no_grad():
        for _ in range(2):
            eager = copy.deepcopy(model)
            for inputs in map(step, range(8)):
                assert_matches(program.run(*map(to_numpy, inputs)), eager(*inputs))
            program.reset()


def test_methods_share_weights_and_state():
    class Counter(nn.Module):
        def __init__(self, layer, writes):
            super().__init__()
            self.layer, self.writes = layer, writes
            self.register_buffer("count", torch.zeros(1))

        def forward(self, x):
            if self.writes:
                self.count.add_(1)
            return self.layer(x) + self.count

    layer, x = nn.Linear(256, 256), torch.randn(2, 256)
    methods = {name: torch.export.export(Counter(layer, name == "step"), (x,)) for name in ("step", "peek")}
    data = to_edge_transform_and_lower(methods, partitioner=[VulkanPartitioner(targets=None)]).to_executorch().buffer
    assert len(data) < 1.1 * layer.weight.nbytes
    with load(data) as program:
        for count in (1, 2):
            assert_matches(program.run(x.numpy(), method="step"), layer(x) + count)
            assert_matches(program.run(x.numpy(), method="peek"), layer(x) + count)


def test_a_method_that_only_overwrites_state():
    class Cell(nn.Module):
        def __init__(self, writes):
            super().__init__()
            self.writes = writes
            self.register_buffer("value", torch.zeros(3))

        def forward(self, x):
            return self.value.copy_(x) if self.writes else self.value + x

    x = torch.randn(3)
    methods = {name: torch.export.export(Cell(name == "set"), (x,)) for name in ("set", "add")}
    data = to_edge_transform_and_lower(methods, partitioner=[VulkanPartitioner(targets=None)]).to_executorch().buffer
    assert not any(method.foreign for method in ProgramFile(data).methods.values())
    with load(data) as program:
        assert_matches(program.run(x.numpy(), method="set"), x)
        assert_matches(program.run(x.numpy(), method="add"), 2 * x)


class Store(nn.Module):
    """One method, which is given the module and its inputs."""

    def __init__(self, action, start=0.0):
        super().__init__()
        self.action = action
        self.register_buffer("cells", torch.full((4,), start))

    def forward(self, *inputs):
        return self.action(self.cells, *inputs)


def with_methods(partitioner=None, **methods):
    programs = {name: torch.export.export(Store(action), tuple(inputs)) for name, (action, *inputs) in methods.items()}
    edge = to_edge_transform_and_lower(programs, partitioner=[partitioner or VulkanPartitioner()])
    return edge.to_executorch().buffer


def push(cells, x):
    cells.add_(x)


def clear(cells):
    cells.zero_()


def peek(cells):
    return cells * 1


def test_methods_that_return_nothing_share_state_and_run_alone():
    ones = torch.ones(4)
    data = with_methods(push=(push, ones), clear=(clear,), peek=(peek,))
    assert not any(method.foreign for method in ProgramFile(data).methods.values())
    with load(data) as program:
        for count in (1, 2):
            program.run(ones.numpy(), method="push")
            assert_matches(program.run(method="peek"), ones * count)
        program.run(method="clear")
        assert_matches(program.run(method="peek"), ones * 0)
    assert not ProgramFile(exported_bytes(Store(push), ones)).methods["forward"].foreign


def test_state_that_stays_with_executorch_is_reported_and_never_quietly_unshared():
    partitioner = VulkanPartitioner(operator_blocklist=["aten.add"])
    with_methods(partitioner, push=(push, torch.ones(4)))
    assert "cells" in [node.name for node in partitioner.cpu_nodes]
    with pytest.raises(ExportError, match="'cells' stays with ExecuTorch in 'push'"):
        with_methods(partitioner, push=(push, torch.ones(4)), peek=(peek,))


def write(cells, positions, x):
    return cells.index_copy_(0, positions, x) * 1


def add_then_look_up(cells, positions, x):
    return cells.add_(1)[positions] + x


@pytest.mark.parametrize("action", [write, add_then_look_up])
@pytest.mark.parametrize("count", [1, 2])
def test_an_index_out_of_range_writes_nothing(action, count):
    x, eager = torch.ones(count), Store(action)
    with load(exported_bytes(Store(action), torch.arange(count), x)) as program:
        with pytest.raises(InputError, match="out of range"):
            program.run(np.array([2, 4])[-count:], x.numpy())
        assert_matches(program.run(np.arange(count), x.numpy()), eager(torch.arange(count), x))


def test_runs_are_refused_after_a_failure_that_changed_state():
    def model(cells, position, later):
        return (cells.index_copy_(0, position, torch.ones(1)).cumsum(0)[later],)

    first = torch.tensor([0])
    with load(exported_bytes(Store(model), first, first)) as program:
        with pytest.raises(InputError, match="out of range"):
            program.run([1], [4])
        with pytest.raises(InputError, match=r"changed the model's state. Call `reset\(\)`"):
            program.run([0], [3])
        program.reset()
        assert program.run([0], [3])[0].tolist() == [1]


def test_a_wrong_out_costs_no_state():
    with load(exported_bytes(Store(lambda cells, x: cells.add_(x) * 1), torch.ones(4))) as program:
        with pytest.raises(InputError, match="must be a writable array"):
            program.run(np.ones(4), out=[np.empty(3, np.float32)])
        assert program.run(np.ones(4))[0].tolist() == [1] * 4


@pytest.mark.parametrize("replacement", [b"", b"\xff" * (1 << 20)], ids=["shorter", "longer"])
def test_a_loaded_program_outlives_its_file(tmp_path, replacement):
    path = tmp_path / "model.pte"
    path.write_bytes(exported_bytes(Store(lambda cells, x: cells.add_(x) * 1, start=5.0), torch.ones(4)))
    with load(path) as program:
        program.run(np.ones(4))
        path.write_bytes(replacement)
        program.reset()
        assert program.run(np.ones(4))[0].tolist() == [6] * 4
