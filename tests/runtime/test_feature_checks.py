"""Drivers that get a feature wrong, made by changing one instruction in every shader that uses it."""

import numpy as np
import pytest
import torch
from torch import nn

from support import assert_matches
from vkdelegate.backend import export
from vkdelegate.runtime import load
from vkdelegate.runtime.checks import verdicts
from vkdelegate.runtime.vulkan.device import Scope, open_device
from vkdelegate.serialization.errors import DeviceError
from vkdelegate.serialization.target import FEATURES
from vkdelegate.shaders.reflection import reflect

SHUFFLE, SHUFFLE_XOR, SIGNED_DOT, MIXED_DOT, IS_NAN, IS_INF, EXTENDED, MATRIX_LOAD = (
    345,
    346,
    4450,
    4452,
    156,
    157,
    12,
    4457,
)
FMA, MIX = 50, 46


def with_other_operation(old, new):
    def change(operation, words):
        words[0] += (new - old) * (operation == old)

    return change


def with_mix_for_fma(operation, words):
    if operation == EXTENDED and words[4] == FMA:
        words[4] = MIX


def with_layout_for_stride(operation, words):
    if operation == MATRIX_LOAD:
        words[5] = words[4]


FAULTS = {
    "subgroups": with_other_operation(SHUFFLE_XOR, SHUFFLE),
    "integer_dot": with_other_operation(SIGNED_DOT, MIXED_DOT),
    "float16": with_mix_for_fma,
    "special_floats": with_other_operation(IS_NAN, IS_INF),
    "cooperative_matrix": with_layout_for_stride,
}


def pytest_generate_tests(metafunc):
    if "feature" in metafunc.fixturenames:
        metafunc.parametrize("feature", [name for name in FAULTS if name in open_device().adapter.target.features])


@pytest.fixture
def unasked(monkeypatch, tmp_path):
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(verdicts, "_verdicts", {})


def inject(monkeypatch, feature):
    create = Scope.create

    def faulty(scope, kind, **fields):
        if kind == "ShaderModule":
            ffi = scope.device.vk.ffi
            words, at = np.frombuffer(ffi.buffer(fields["pCode"]), np.int32).copy(), 5
            while feature in reflect(words.tobytes()).features and at < len(words):
                length = words[at] >> 16
                FAULTS[feature](words[at] & 0xFFFF, words[at : at + length])
                at += length
            fields["pCode"] = ffi.from_buffer("uint32_t[]", words)
        return create(scope, kind, **fields)

    monkeypatch.setattr(Scope, "create", faulty)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(128, 96)

    def forward(self, x, codes):
        return self.layer(x).softmax(1), torch._int_mm(codes, codes.T), x.log().isnan()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, path = Everything(), tmp_path_factory.mktemp("model") / "model.pte"
    inputs = torch.randn(80, 128), torch.randint(-128, 128, (40, 1200), dtype=torch.int8)
    export(model, inputs, path, precision="fp16-fast", targets=None)
    return model, inputs, path


def test_a_sound_driver_keeps_every_feature_and_is_asked_once(unasked, monkeypatch, caplog):
    device = open_device(0)
    assert verdicts.trusted_target(device) == device.adapter.target and not caplog.messages
    verdicts._verdicts.clear()
    monkeypatch.delattr(verdicts, "_ask")
    assert verdicts.trusted_target(device) == device.adapter.target


def test_a_wrong_feature_is_dropped_with_one_warning_and_stays_dropped(feature, exported, unasked, monkeypatch, caplog):
    model, inputs, path = exported
    inject(monkeypatch, feature)
    for _ in range(2):
        with load(path) as program:
            assert_matches(program.run(*(x.numpy() for x in inputs)), model(*inputs), 2e-3)
    assert sum(FEATURES[feature] in message and "wrong answers" in message for message in caplog.messages) == 1

    verdicts._verdicts.clear()
    monkeypatch.delattr(verdicts, "_ask")
    assert feature not in verdicts.trusted_target(open_device()).features


def test_a_feature_whose_pipeline_cannot_be_built_is_dropped(unasked, monkeypatch):
    create = verdicts.create_pipeline

    def refusing(scope, shader, *rest):
        if shader.name == "special_floats":
            raise DeviceError("Vulkan failed to build the pipeline: VK_ERROR_UNKNOWN")
        return create(scope, shader, *rest)

    monkeypatch.setattr(verdicts, "create_pipeline", refusing)
    assert verdicts.trusted_target(open_device()) == open_device().adapter.target.without("special_floats")
