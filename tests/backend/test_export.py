import math

import numpy as np
import pytest
import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch import nn
from torch.export import Dim

from support import Function, assert_matches, check_export, exported_bytes
from vkdelegate.backend import ExportError, VkDelegateError, export
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.runtime import load
from vkdelegate.serialization.pte import ProgramFile


def cpu_nodes(model, *inputs, dynamic=None, **options):
    partitioner = VulkanPartitioner(**options)
    to_edge_transform_and_lower(torch.export.export(model, inputs, dynamic_shapes=dynamic), partitioner=[partitioner])
    return partitioner.cpu_nodes


@pytest.mark.parametrize("is_decomposed_first", [False, True])
def test_executorch_flows_give_one_partition(is_decomposed_first):
    model, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 5, 16)
    exported, partitioner = torch.export.export(model, (x,)), VulkanPartitioner()
    if is_decomposed_first:
        edge = to_edge(exported).to_backend(partitioner)
    else:
        edge = to_edge_transform_and_lower(exported, partitioner=[partitioner])
    data = edge.to_executorch().buffer
    method = ProgramFile(data).methods["forward"]
    assert len(method.calls) == 1 and not method.foreign and not partitioner.cpu_nodes
    with load(data) as program:
        assert_matches(program.run(x.numpy()), model(x))


def test_top_level_sequential_and_infinite_constants():
    check_export(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), torch.randn(2, 3, 5, 5))
    check_export(lambda x: x * 0, torch.tensor([1, math.inf, math.nan]))
    check_export(lambda x: x.masked_fill(x > 0.5, -math.inf).softmax(1), torch.randn(3, 9))


@pytest.mark.parametrize("precision,itemsize", [("fp32", 4), ("fp16", 2)])
def test_a_tied_weight_is_stored_once(precision, itemsize):
    model = nn.Sequential(nn.Embedding(2000, 64), nn.Linear(64, 2000, bias=False))
    model[1].weight = model[0].weight
    size = len(exported_bytes(model, torch.tensor([1, 2]), precision=precision))
    assert 1 < size / (2000 * 64 * itemsize) < 1.05


def test_each_cpu_node_is_reported_with_its_reason(caplog):
    model = nn.Sequential(nn.ReLU(), Function(lambda x: x.double().sin() + torch.rand(3)))
    left = {node.op: (node.module_path, node.reason) for node in cpu_nodes(model, torch.randn(3))}
    assert left == {
        "aten.sin.default": ("1", "GLSL has no sin for float64"),
        "aten.rand.default": ("1", "it draws random numbers"),
    }
    assert "(aten.rand.default in 1) stays on the CPU: it draws random numbers" in caplog.text


def test_an_unbounded_size_says_how_to_bound_it():
    (node,) = cpu_nodes(nn.ReLU(), torch.randn(3), dynamic=({0: Dim("rows")},))
    assert "no upper bound" in node.reason and "max=" in node.reason


@pytest.mark.parametrize(
    "options,paths",
    [
        ({"operator_blocklist": [torch.ops.aten.linear]}, {"0", "2.0"}),
        ({"operator_allowlist": ["aten.linear.default"]}, {"1", "2.1"}),
        ({"nn_module_blocklist": [nn.Tanh, "ReLU"]}, {"1", "2.1"}),
        ({"nn_module_allowlist": ["2"], "nn_module_blocklist": ["2.0"]}, {"0", "1", "2.0"}),
    ],
)
def test_allow_and_block_lists(options, paths):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    assert {node.module_path for node in cpu_nodes(model, torch.randn(2, 4), **options)} == paths


def test_a_failed_export_names_the_cause_and_keeps_the_old_file(tmp_path):
    path, x = tmp_path / "model.pte", torch.randn(3)
    path.write_bytes(b"old")
    with pytest.raises(ExportError, match="could not trace"):
        export(Function(lambda x: x if x.sum() > 0 else -x), (x,), path)
    with pytest.raises(VkDelegateError, match="precision must be 'fp32' or 'fp16'"):
        export(nn.ReLU(), (x,), path, precision="half")
    with pytest.raises(ExportError, match="folder that exists"):
        export(nn.ReLU(), (x,), tmp_path / "missing" / "model.pte")
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


@pytest.mark.tooling
def test_an_operator_that_nothing_can_run_is_refused_at_export(tmp_path):
    with pytest.raises(ExportError, match=r"no kernel for them: digamma \(there is no lowering"):
        export(Function(torch.digamma), (torch.rand(3),), tmp_path / "model.pte")
    assert not list(tmp_path.iterdir())


@pytest.mark.tooling
def test_a_cast_to_complex_on_the_cpu_is_refused_at_export(tmp_path):
    with pytest.raises(ExportError, match=r"no kernel for them: _to_copy \(complex64"):
        export(Function(lambda x: x.to(torch.cfloat).tanh().real), (torch.randn(8),), tmp_path / "model.pte")


def test_a_mutated_input_is_changed_in_place_and_is_no_output():
    data = exported_bytes(lambda x, y: y.relu_() * x, torch.randn(3), torch.randn(3))
    assert not ProgramFile(data).methods["forward"].foreign
    x, y = np.float32([1, 2, 3]), np.float32([-1, 2, -3])
    with load(data) as program:
        assert_matches(program.run(x, np.broadcast_to(y, 3)), torch.tensor([0.0, 4, 0]))
        assert y.tolist() == [-1, 2, -3]
        assert_matches(program.run(x, y), torch.tensor([0.0, 4, 0]))
        assert (x.tolist(), y.tolist()) == ([1, 2, 3], [0, 2, 0])


@pytest.mark.tooling
def test_sampling_beside_a_mutated_input():
    x = np.zeros(4000, np.float32)
    with load(exported_bytes(lambda x: x.add_(3) + torch.randn_like(x), torch.zeros(4000))) as program:
        (noisy,) = program.run(x)
    assert (x == 3).all() and abs(noisy.mean() - 3) < 0.2 and abs(noisy.std() - 1) < 0.2


def test_sizes_that_come_from_floats():
    def resize(x):
        return nn.functional.interpolate(x, scale_factor=1.5, mode="bicubic")[..., : math.ceil(x.shape[3] / 3)]

    model, x, sizes = Function(resize), torch.randn(1, 2, 9, 14), {2: Dim.DYNAMIC(max=40), 3: Dim.DYNAMIC(max=40)}
    data = exported_bytes(model, x, dynamic=[sizes])
    assert not ProgramFile(data).methods["forward"].foreign
    with load(data) as program:
        for image in (x, torch.randn(1, 2, 40, 7)):
            assert_matches(program.run(image.numpy()), resize(image))


def test_a_complex_rotary_embedding_stays_on_the_gpu():
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("turns", torch.polar(torch.ones(16, 4), torch.randn(16, 4)), persistent=False)

        def forward(self, x):
            pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
            return torch.view_as_real(pairs * self.turns[: x.shape[1]].view(1, -1, 1, 4)).flatten(3)

    x, longer = torch.randn(2, 5, 3, 8), torch.randn(2, 16, 3, 8)
    check_export(Rotary(), x, dynamic=({1: Dim("length", max=16)},), also=[(longer,)])


def test_a_python_number_does_not_widen_a_tensor_of_rank_0():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.tensor(126, dtype=torch.int8))

        def forward(self, x):
            return x.sum() * 0.5, torch.nn.functional.softshrink(x[0]), self.count.add_(1) + 2

    x = torch.tensor([1.5, 2, -8], dtype=torch.half)
    with load(exported_bytes(Counter(), x)) as program:
        model = Counter()
        for _ in range(2):
            assert_matches(program.run(x.numpy()), model(x))
