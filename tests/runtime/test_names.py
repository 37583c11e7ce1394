"""Calls by name, and tensors of other libraries."""

from collections import namedtuple
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from support import ROOT, assert_matches, exported_bytes, invoke, report
from vkdelegate.backend import export
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.runtime import FormatError, InputError, load
from vkdelegate.serialization.pte import ProgramFile

Span = namedtuple("Span", "start end")


@dataclass
class Extras:
    shift: torch.Tensor
    absent: torch.Tensor | None = None


torch.export.register_dataclass(Extras, serialized_type_name="test_names.Extras")


class Nested(nn.Module):
    def forward(self, x, batch, unused=None, mask=None, scale=1.0, *, extras=None, mode="sum", flag=False):
        y = x * batch["pair"][0] - batch["pair"][1] + batch["bias"] * scale + extras.shift
        return {"file": y * mask, "states": [y + 1, (y + 2, None)], "span": Span(y + 3, y + 4), "top": y.max(1)}


def arguments(rows=3):
    x, first, second, bias, mask, shift = torch.randn(6, rows, 4).clone().unbind()
    return x, {"pair": (first, second), "bias": bias}, mask, Extras(shift)


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    path, (x, batch, mask, extras) = tmp_path_factory.mktemp("names") / "nested.pte", arguments()
    rows, shapes = Dim("rows", min=1, max=8), torch.export.ShapesCollection()
    for tensor in tree_leaves((x, batch, mask, extras.shift)):
        shapes[tensor] = {0: rows}
    kwargs = {"scale": 2.0, "extras": extras, "mask": mask, "mode": "sum"}
    export(Nested(), (x, batch), path, kwargs=kwargs, dynamic_shapes=shapes, targets=None)
    return path


def test_a_call_takes_and_returns_the_models_structure(nested):
    x, batch, mask, extras = arguments(5)
    expected = Nested()(x, batch, None, mask, 2.0, extras=extras)
    with load(nested) as program:
        for result in (
            program(x, batch, None, mask, 2.0, extras=extras, flag=False),
            program(extras={"shift": extras.shift}, mask=mask, batch=dict(reversed(batch.items())), x=x),
        ):
            assert list(result) == list(expected) and type(result["states"]) is list
            assert type(result["states"][1]) is tuple and result["states"][1][1] is None
            assert_matches([result["span"].end, result["top"].indices], (expected["span"].end, expected["top"].indices))
            assert_matches(*([x for x in tree_leaves(tree) if x is not None] for tree in (result, expected)))


def test_a_mistaken_call_names_the_argument(nested):
    x, batch, mask, extras = arguments()
    good = {"x": x, "batch": batch, "mask": mask, "extras": extras}
    with load(nested) as program:
        for args, kwargs, message in (
            ((x,), good, "got the argument 'x' twice"),
            ((x,) * 6, {}, r"takes 5 argument\(s\) by position"),
            ((x, batch), {"extras": extras}, "needs the argument 'mask'"),
            ((), good | {"maks": mask}, "not exported with an argument 'maks'. It takes: x, batch, scale"),
            ((), good | {"unused": x}, "'unused' was fixed to None at export, but is a Tensor"),
            ((), good | {"scale": 3.0}, "'scale' was fixed to 2.0"),
            ((), good | {"mode": "mean"}, "'mode' was fixed to 'sum'"),
            ((), good | {"flag": True}, "'flag' was fixed to False"),
            ((), good | {"batch": batch | {"more": x}}, r"'batch' must be a dict with the keys \['pair', 'bias'\]"),
            ((), good | {"batch": batch | {"pair": x}}, r"'batch\['pair'\]' must be a tuple of 2"),
            ((), good | {"extras": Extras(x, x)}, "'extras' must be a dict"),
            ((), good | {"mask": None}, "input 'mask' must be float32"),
            ((), good | {"method": "other"}, "has no method 'other'"),
        ):
            with pytest.raises(InputError, match=message):
                program(*args, **kwargs)


def test_methods_inspect_and_run_give_the_same_names(nested, tmp_path):
    outputs = ["file", "states.0", "states.1.0", "output_3", "span.start", "span.end", "top.values", "top.indices"]
    with load(nested) as program:
        signature = program.methods["forward"]
    assert [item.name for item in signature.outputs] == outputs
    assert [item.name for item in signature.inputs][:4] == ["x", "batch_pair_0", "batch_pair_1", "batch_bias"]
    top = signature.outputs[-1]
    assert (top.dtype, top.shape[0].min, top.shape[0].max) == ("int64", 1, 8) and signature.inputs[0].shape[1] == 4
    assert [item["name"] for item in report("inspect", nested)["methods"][0]["outputs"]] == outputs

    path, x = tmp_path / "model.pte", np.arange(3, dtype=np.float32)
    path.write_bytes(exported_bytes(lambda x: {"file": x + 1, "rest": [x * 2]}, torch.ones(3)))
    np.save(tmp_path / "x.npy", x)
    for options, names in (((), ["output_0", "output_1"]), (("--named",), ["file", "rest.0"])):
        invoke("run", path, tmp_path / "x.npy", "-o", tmp_path / "out.npz", *options)
        with np.load(tmp_path / "out.npz") as saved:
            np.testing.assert_equal(dict(saved), dict(zip(names, (x + 1, x * 2))))


def test_an_older_file_is_called_by_the_names_that_it_has():
    with load(ROOT / "tests/serialization/graph_v1.pte") as program:
        signature = program.methods["forward"]
        inputs = {
            item.name: np.ones([size if isinstance(size, int) else size.max for size in item.shape], item.dtype)
            for item in signature.inputs
        }
        by_name = tree_leaves(program(**dict(reversed(inputs.items()))))
        program.reset()
        np.testing.assert_equal(by_name, program.run(*inputs.values()))


def test_a_file_of_executorchs_flow_keeps_its_structure():
    class Model(nn.Module):
        def forward(self, pair, x, *, y):
            return {"sum": pair[0] + pair[1], "rest": [x - y]}

    a, b, x, y = torch.randn(4, 3).clone().unbind()
    traced = torch.export.export(Model(), ((a.clone(), b.clone()), x.clone()), {"y": y})
    edge = to_edge_transform_and_lower(traced, partitioner=[VulkanPartitioner(targets=None)])
    with load(edge.to_executorch().buffer) as program:
        for result in (program((a, b), y=y, x=x), *(program(y=y, pair_0=a, pair_1=b, x=x) for _ in range(2))):
            np.testing.assert_equal(result, {"sum": (a + b).numpy(), "rest": [(x - y).numpy()]})


def test_names_that_do_not_fit_the_method_are_damage(nested):
    file = ProgramFile(nested)
    for old, new in ((b'"x": 0', b'"x": 1'), (b'"result"', b'"other"'), (b"{", b"[")):
        pieces = file.with_appendix({"interface": bytes(file.appendix["interface"]).replace(old, new)})
        with pytest.raises(FormatError, match="names of the inputs and outputs"):
            load(b"".join(pieces))


class DLPackOnly:
    def __init__(self, data):
        self.data = data

    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)


class OlderDLPack(DLPackOnly):
    def __dlpack__(self, stream=None):
        return self.data.__dlpack__()


def as_it_is(tensor):
    return tensor


@pytest.fixture(scope="module")
def accumulating():
    def function(total, step):
        return total.add_(step) * 2, step.bfloat16() * 2

    with load(exported_bytes(function, torch.ones(2, 3), torch.ones(2, 3).bfloat16())) as program:
        yield program


@pytest.mark.parametrize("wrap", [as_it_is, torch.Tensor.requires_grad_, DLPackOnly, OlderDLPack])
def test_tensors_are_read_changed_and_filled_in_place(accumulating, wrap):
    total, step = torch.ones(3, 3)[1:], torch.arange(6).reshape(3, 2).bfloat16().T
    targets = torch.zeros(3, 2).T, torch.zeros(2, 3).bfloat16()
    out = list(map(wrap, targets))
    assert accumulating.run(wrap(total), wrap(step), out=out)[1] is out[1]
    assert total.equal(1 + step.float()) and targets[0].equal(2 * total) and targets[1].equal(2 * step)
    assert accumulating(wrap(total), wrap(step))[1].dtype == ml_dtypes.bfloat16


def test_an_array_that_numpy_can_fetch_needs_no_dlpack(accumulating):
    class Remote:
        def __dlpack__(self, **_):
            raise BufferError("it is on another device")

        def __array__(self, dtype=None, copy=None):
            return np.ones((2, 3), np.float32)

    assert (accumulating(Remote(), Remote())[0] == 4).all()


def test_a_tensor_that_is_written_gets_a_new_version(accumulating):
    total = torch.ones(2, 3)
    accumulating.run(total, torch.ones(2, 3))
    assert total._version == 1


def test_tensors_that_cannot_serve_are_refused(accumulating):
    x, step = torch.ones(2, 3), torch.ones(2, 3).bfloat16()
    frozen = np.ones((2, 3), np.float32)
    frozen.flags.writeable = False
    for inputs, out, message in (
        ((x, x.to("meta")), None, "input 'inputs_1' must be an array.*meta"),
        ((x, x.to_sparse()), None, "input 'inputs_1' must be an array"),
        ((x, DLPackOnly(x.cfloat())), None, "not real numbers"),
        ((x, DLPackOnly(x)), None, "shares memory"),
        ((x, step), [DLPackOnly(frozen), step], r"out\[0\] must be a writable"),
        ((x, step), [torch.ones(3).expand(2, 3), step], r"out\[0\] must be a writable"),
        ((x, step), x, "out must be a list"),
    ):
        with pytest.raises(InputError, match=message):
            accumulating.run(*inputs, out=out)
    assert x.equal(torch.ones(2, 3))
