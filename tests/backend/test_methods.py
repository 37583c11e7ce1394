"""`export` of keyword inputs, of traced programs, and of several methods."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from support import assert_matches, check_export
from vkdelegate.backend import ExportError, export
from vkdelegate.runtime import InputError, load
from vkdelegate.serialization.pte import ProgramFile


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("total", torch.zeros(64))

    def add(self, x):
        self.total.add_(self.layer(x).sum(0))

    def read(self, x):
        return self.layer(x) * self.total

    def clear(self):
        self.total.zero_()


class Method(nn.Module):
    """Each holds the model under another name."""

    def __init__(self, model, name):
        super().__init__()
        self.name = name
        self.add_module(f"of_{name}", model)

    def forward(self, *inputs):
        return getattr(getattr(self, f"of_{self.name}"), self.name)(*inputs)


def traced_methods(model):
    x, rows = torch.randn(3, 64), (({0: Dim("rows", min=1, max=8)},),)
    return {
        "add": torch.export.export(Method(model, "add"), (x,), dynamic_shapes=rows),
        "read": torch.export.export(Method(model, "read"), (x,)),
        "clear": torch.export.export(Method(model, "clear"), ()),
    }


@torch.no_grad()
def test_methods_share_weights_and_state(tmp_path):
    model, path, x = Memory(), tmp_path / "memory.pte", torch.randn(3, 64)
    export(traced_methods(model), path, targets=None)
    assert sum(map(len, ProgramFile(path).named_data.values())) < 1.1 * model.layer.weight.nbytes
    with load(path) as program:
        for name, *inputs in (("add", x), ("add", x[:1]), ("read", x), ("clear",), ("add", -x), ("read", x)):
            results, expected = program.run(*inputs, method=name), getattr(model, name)(*inputs)
            if name == "read":
                assert_matches(results, expected)


def test_methods_are_quantized_together_though_one_has_no_layer(tmp_path):
    model, path = Memory(), tmp_path / "memory.pte"
    methods = traced_methods(model)
    export(methods, None, path, quantize="int8", targets=None)
    assert sum(map(len, ProgramFile(path).named_data.values())) < 0.4 * model.layer.weight.nbytes
    with pytest.raises(ExportError, match="no linear or embedding layer"):
        export(methods["clear"], path=path, quantize="int8")


@torch.no_grad()
def test_a_traced_program_is_left_as_it_was_and_its_bounds_hold(tmp_path):
    model, x, path = nn.Sequential(nn.Linear(32, 4)), torch.randn(3, 32), tmp_path / "model.pte"
    traced = torch.export.export(model, (x,), dynamic_shapes=({0: Dim("rows", max=8)},))
    before = str(traced), list(traced.state_dict)
    export(traced, (), path, quantize="int4", targets=None)
    assert (str(traced), list(traced.state_dict)) == before
    torch.export.save(traced, tmp_path / "model.pt2")
    export(torch.export.load(tmp_path / "model.pt2"), path, targets=None)
    with load(path) as program:
        assert_matches(program.run(x[:1]), model(x[:1]))
        with pytest.raises(InputError, match="bounds"):
            program.run(torch.randn(9, 32))


def test_stages_are_reported_and_a_module_need_be_in_one_method_only(tmp_path, caplog):
    stages, methods = [], traced_methods(Memory())
    options = {"precision": "fp16", "fp32_modules": [nn.Linear, "absent"], "targets": None}
    export(methods, tmp_path / "memory.pte", progress=lambda *stage: stages.append(stage), **options)
    assert stages[0][0] == "Decomposing operators" and stages[-1][0] == "Writing the file"
    assert any(stage == "Choosing operators" and 0 < done < total for stage, done, total in stages)
    (warning,) = (message for message in caplog.messages if "No module" in message)
    assert "'absent'" in warning


def test_an_example_may_be_expanded():
    check_export(lambda x, y: x * y, torch.randn(3).expand(2, 3), torch.from_numpy(torch.randn(3).numpy()[None]))


def test_mistaken_arguments_are_named(tmp_path):
    model, x, path = nn.ReLU(), torch.randn(3), tmp_path / "model.pte"
    traced = torch.export.export(model, (x,))
    for arguments, options, message in (
        ((model, (x,)), {}, "needs the path"),
        ((model, {"input": x}, path), {}, "kwargs="),
        (({"forward": model}, path), {}, "torch.export.export"),
        (({}, path), {}, "dict from each name"),
        ((traced, path), {"dynamic_shapes": ({0: Dim("n", max=4)},)}, "has its shapes already"),
    ):
        with pytest.raises(InputError, match=message):
            export(*arguments, **options)
    assert not path.exists()
