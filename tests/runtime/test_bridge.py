"""Programs with CPU operators, which run through ExecuTorch's own runtime."""

import os

import numpy as np
import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torch.export import Dim

from support import Function, assert_matches, check_export, command, quick, to_numpy
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.runtime import InputError, load, register
from vkdelegate.serialization.pte import ProgramFile

pytestmark = pytest.mark.tooling


def sandwich():
    return nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Flatten(0, 1), nn.Tanh(), nn.Linear(8, 3)).eval()


def ids(batch, length):
    return torch.randint(0, 20, (batch, length))


@pytest.fixture(scope="module")
def mixed():
    model, sizes = sandwich(), {0: Dim("batch", max=4), 1: Dim("length", max=64)}
    exported = torch.export.export(model, (ids(2, 5),), dynamic_shapes=(sizes,))
    partitioner = VulkanPartitioner(operator_blocklist=[torch.ops.aten.tanh.default])
    data = to_edge_transform_and_lower(exported, partitioner=[partitioner]).to_executorch().buffer
    method = ProgramFile(data).methods["forward"]
    assert len(method.calls) == 2 and "aten::tanh.out" in method.foreign
    return model, data


def test_load_runs_a_cpu_operator_between_dynamic_partitions(mixed):
    model, data = mixed
    with load(data) as program:
        with pytest.raises(InputError, match="index is out of range"):
            program.run(np.full((1, 2), 20))
        with pytest.raises(InputError, match=r"1\.\.64\], but is int64\[1, 65\]"):
            program.run(to_numpy(ids(1, 65)))
        for x in (ids(3, 17), ids(1, 1), ids(4, 64)):
            assert_matches(program.run(x.numpy()), model(x))
        program.reset()
        assert_matches(program.run(x.numpy()), model(x))


@pytest.mark.long
def test_executorch_runs_our_partitions_beside_xnnpack():
    from executorch.runtime import Runtime

    model, x = sandwich(), ids(2, 5)
    partitioners = [VulkanPartitioner(nn_module_blocklist=["1"]), XnnpackPartitioner()]
    data = (
        to_edge_transform_and_lower(torch.export.export(model, (x,)), partitioner=partitioners).to_executorch().buffer
    )
    assert "the XnnpackBackend delegate" in ProgramFile(data).methods["forward"].foreign
    register()
    register()
    program = Runtime.get().load_program(data)
    assert_matches([program.load_method("forward").execute([x])[0].numpy()], model(x))


@pytest.mark.parametrize("blocked", quick(["aten.nonzero", "aten.add"], "aten.nonzero"))
def test_a_size_from_data_passes_to_and_from_the_cpu(blocked):
    model = Function(lambda x: (((x * 2 > 0).nonzero() + 1) * 3, x.nonzero(), torch.where(x > 1)))
    runs = torch.randn(4, 3), -torch.ones(4, 3)
    partitioner = VulkanPartitioner(operator_blocklist=[blocked], targets=None)
    lowered = to_edge_transform_and_lower(torch.export.export(model, runs[:1]), partitioner=[partitioner])
    with load(lowered.to_executorch().buffer) as program:
        for x in runs:
            assert_matches(program.run(x.numpy()), model(x))


def test_an_empty_input_of_a_cpu_operator():
    check_export(lambda empty, x: (empty.flip(0), x.sin()), torch.ones(5, 0), torch.ones(2, dtype=torch.float64))


def test_without_a_compiler_the_error_names_the_operators_and_the_fix(mixed, tmp_path):
    (tmp_path / "model.pte").write_bytes(mixed[1])
    environment = {**os.environ, "CXX": "no-such-compiler", "VKDELEGATE_CACHE": str(tmp_path)}
    result = command("bench", tmp_path / "model.pte", env=environment)
    assert result.returncode == 1 and "aten::tanh" in result.stderr and "apt install g++" in result.stderr
