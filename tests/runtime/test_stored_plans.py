"""Running with no shader compiler, from the plans in a file."""

import json
import logging
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.export import Dim

from support import assert_matches, command, device_target, exported_bytes, no_compiler
from vkdelegate.backend import ExportError
from vkdelegate.runtime import FormatError, InputError, ToolchainError, load
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.plans import plans_for
from vkdelegate.serialization.payload import Payload
from vkdelegate.serialization.profiles import PROFILES, find_target, target_as_json
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.shaders.reflection import reflect


@pytest.fixture
def without_compiler():
    with ExitStack() as stack:
        yield lambda: stack.enter_context(no_compiler())


def payload_of(data):
    return Payload(ProgramFile(data).methods["forward"].calls[0].payload)


def test_the_best_stored_plan_that_fits_runs_without_a_compiler(without_compiler, tmp_path):
    board = tmp_path / "my board.json"
    board.write_text(command("doctor", "--json").stdout, "utf-16")
    model, ids = nn.Sequential(nn.Embedding(900, 256), nn.LayerNorm(256), nn.Linear(256, 8)), torch.arange(5) * 200
    data = exported_bytes(model, ids, dynamic=({0: Dim("n", max=9)},), targets=["mali-valhall", board])
    assert len(data) < 1.15 * sum(weight.nbytes for weight in model.parameters())
    (tmp_path / "model.pte").write_bytes(data)
    assert "plan for my board" in command("inspect", tmp_path / "model.pte").stdout
    stored, device = payload_of(data).stored_plans(), device_target()
    assert list(stored) == ["minimum", "mali-valhall", "my board"]

    without_compiler()
    assert plans_for(payload_of(data), device, Options(), {}).plans == stored["my board"]
    assert plans_for(payload_of(data), PROFILES["mali-valhall"], Options(), {}).plans == stored["mali-valhall"]
    assert plans_for(payload_of(data), PROFILES["adreno"], Options(), {}).plans == stored["minimum"]
    *_, fitted = plans_for(
        payload_of(data), replace(PROFILES["adreno"], features=("special_floats",)), Options(), {}
    ).plans
    assert all(reflect(shader.spirv).features == {"special_floats"} for shader in fitted.shaders)
    with pytest.raises(ToolchainError, match=r"'minimum' needs \d+ buffers in one shader.* apt install glslang-tools"):
        plans_for(payload_of(data), replace(device, max_bindings=2), Options(), {})
    for profile in (None, "minimum"):
        with load(data, profile=profile) as program:
            assert_matches(program.run(ids[:3].numpy()), model(ids[:3]))


def test_the_minimum_plan_keeps_nan_on_a_device_that_can(without_compiler):
    def model(x):
        return torch.where(x < 0, 0, x), x * 0, x - x

    x = torch.tensor([1, -2, torch.nan, torch.inf])
    data = exported_bytes(model, x, targets=())
    without_compiler()
    with load(data) as program:
        assert_matches(program.run(x.numpy()), model(x))


def test_an_export_host_without_a_compiler_warns(without_compiler, caplog, monkeypatch):
    without_compiler()
    with caplog.at_level(logging.WARNING, "vkdelegate"):
        data = exported_bytes(torch.relu, torch.randn(3), targets=())
    assert "holds no plans" in caplog.text and not payload_of(data).stored_plans()
    with pytest.raises(ToolchainError, match=r"no stored plan .* no shader compiler was found"):
        load(data)


def test_only_a_target_that_was_asked_for_must_be_able_to_run_the_model(caplog):
    x = torch.ones(2, dtype=torch.float64)
    assert not payload_of(exported_bytes(torch.square, x, targets=())).stored_plans()
    assert "no plan for the minimum profile" in caplog.text
    with pytest.raises(ExportError, match=r"target 'adreno'.*double precision"):
        exported_bytes(torch.square, x, targets="adreno")


@pytest.mark.parametrize(
    "change,message",
    [
        ({"version": 3}, "upgrade vkdelegate"),
        ({"family": "voodoo"}, "must be one of unknown"),
        ({"max_bindings": "8"}, "'max_bindings' must be like 8"),
        ({"max_invocation": 8}, "'max_invocation' is not one of"),
        ({"features": ["fp16"]}, "'fp16' is not one of"),
        ({"max_groups": 0}, "at least 1"),
    ],
)
def test_mistakes_in_a_target_file_are_named(change, message, tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({"target": target_as_json(PROFILES["adreno"]) | change}))
    with pytest.raises(FormatError, match=message):
        find_target(tmp_path / "t.json")


def test_an_unknown_profile_lists_the_known_ones():
    with pytest.raises(InputError, match=r"'mali' is neither a profile \(minimum, raspberry-pi-5, mali-valhall"):
        find_target("mali")
