"""Devices with less than the one that is here, played by restricting it."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from kernel_cases import CASES, case
from support import Traced, device_target, minimum_target, quick
from vkdelegate.runtime import DeviceError, UnsupportedError
from vkdelegate.runtime.vulkan.adapter import Adapter
from vkdelegate.runtime.vulkan.api import api
from vkdelegate.runtime.vulkan.device import open_device
from vkdelegate.serialization.profiles import PROFILES
from vkdelegate.shaders.reflection import reflect


@pytest.fixture
def driver_calls(monkeypatch):
    """What really reaches the driver: each shader's declarations, each binding's size and each grid."""
    vk, seen = api(), {"shaders": [], "ranges": [], "grids": []}

    def spy(name, note):
        real = getattr(vk, name)
        monkeypatch.setattr(vk, name, lambda *arguments: note(*arguments) or real(*arguments))

    def note_shader(_device, info, *_):
        seen["shaders"].append(reflect(bytes(vk.ffi.buffer(info.pCode, info.codeSize))))

    def note_write(_device, _count, write, *_):
        seen["ranges"] += [write.pBufferInfo[n].range for n in range(write.descriptorCount)]

    spy("vkCreateShaderModule", note_shader)
    spy("vkUpdateDescriptorSets", note_write)
    spy("vkCmdDispatch", lambda _commands, *grid: seen["grids"].extend(grid))
    return seen


def assert_within(seen, profile):
    assert seen["shaders"] and max(seen["ranges"]) <= profile.max_buffer_range
    assert max(seen["grids"], default=0) <= profile.max_groups
    for shader in seen["shaders"]:
        assert shader.features <= set(profile.features)
        assert math.prod(shader.workgroup) <= profile.max_invocations
        assert shader.shared_bytes <= profile.max_shared_bytes
        assert len({resource.binding for resource in shader.resources}) <= profile.max_bindings


@pytest.mark.parametrize("name", quick(PROFILES, "minimum", "adreno"))
def test_every_kernel_family_under_each_profile(name, driver_calls):
    for template in CASES:
        case(template).check(target=device_target().restricted_to(PROFILES[name]))
    assert_within(driver_calls, PROFILES[name])


def test_forty_tensors_concatenate_under_eight_bindings(driver_calls):
    Traced(lambda *xs: torch.cat(xs), *(torch.randn(n + 1, 3) for n in range(40))).check(target=minimum_target())
    assert_within(driver_calls, PROFILES["minimum"])


def test_matmul_and_softmax_under_128_threads(driver_calls):
    traced = Traced(lambda a, b: (a @ b).softmax(1), torch.randn(140, 70), torch.randn(70, 3000))
    traced.check(target=minimum_target())
    assert_within(driver_calls, PROFILES["minimum"])


class TiedEmbedding(nn.Module):
    def __init__(self, rows, width):
        super().__init__()
        self.table = nn.Parameter(torch.rand(rows, width) - 0.5)

    def forward(self, ids):
        return self.table[ids] @ self.table.T


def test_a_tied_embedding_beyond_the_buffer_range(driver_calls):
    Traced(TiedEmbedding(51866, 1280), torch.tensor([0, 30521, 51865])).check(target=minimum_target())
    assert_within(driver_calls, PROFILES["minimum"])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_inputs_activations_and_outputs_beyond_the_buffer_range(precision, driver_calls):
    layers = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 7, 1))

    def model(x):
        return layers(x), x.mT > 0, x.sum(1).long()

    target = replace(minimum_target(), max_buffer_range=17000, max_groups=3)
    traced = Traced(model, torch.randn(2, 8, 11, 17).round(), precision=precision, dynamic=({0: Dim("n", max=3)},))
    traced.check((torch.randn(3, 8, 11, 17).round(),), target=target)
    assert_within(driver_calls, target)


def test_64_bit_integers_need_no_feature():
    def model(a, b):
        quotients = a // b, a % b, a.fmod(b), torch.div(a, b, rounding_mode="trunc")
        shifts = a << b.abs() % 64, a >> b.abs() % 64
        casts = a.float(), (a // 4).float().long(), a.int(), a.bool(), b.int().long()
        return a + b, a - b, a * b, -a, a.abs(), a < b, torch.maximum(a, b), a**3, a.sum(), *quotients, *shifts, *casts

    edges = [1, -1, 3, -7, 33, 2**31, -(2**31), 2**32 - 1, 2**32, 2**40 + 1, -(2**53) - 1, 2**63 - 1, -(2**63) + 1]
    values = torch.tensor(edges + np.random.default_rng(0).integers(-(2**62), 2**62, 8).tolist())
    Traced(model, torch.cat([values, torch.tensor([0])])[:, None], values).check(target=minimum_target())


def test_double_precision_is_refused_by_name():
    with pytest.raises(UnsupportedError, match=r"aten\.mul.* needs double precision \(float64\)"):
        Traced(lambda x: x * 3, torch.ones(2, dtype=torch.float64)).plan(minimum_target())


def test_activations_beyond_one_allocation_take_several_and_one_tensor_beyond_it_is_refused(monkeypatch):
    def function(x):
        parts = [(x * factor).softmax(1) for factor in range(1, 6)]
        return sum(part.flip(0) * other for part, other in zip(parts, parts[::-1]))

    traced, adapter = Traced(function, torch.randn(32, 64)), open_device().adapter
    target = replace(device_target(), max_allocation=20_000)
    arenas = [buffer.size for buffer in traced.plan(target).buffers if buffer.role.value == "arena"]
    assert len(arenas) > 1 and max(arenas) <= 20_000
    traced.check(target=target)
    monkeypatch.setattr(adapter, "target", replace(adapter.target, max_allocation=4096))
    with pytest.raises(DeviceError, match="allows 4,096 in one allocation"):
        traced.check()


def test_no_subgroups_are_used_where_full_ones_cannot_be_required(monkeypatch):
    monkeypatch.setattr(Adapter, "can_require_full_subgroups", False)
    target = Adapter(open_device().adapter.handle).target
    assert not {"subgroups", "cooperative_matrix"}.intersection(target.features)
