import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

from vkdelegate.runtime import FormatError, InputError
from vkdelegate.runtime.execution.arguments import as_array
from vkdelegate.serialization.plan import Parameter
from vkdelegate.tools.arrays import read_inputs

EXPECTED = [Parameter("ids", "int64", (2, 3), None), Parameter("x", "float32", (2, 3), None)]
IDS, X = np.arange(6).reshape(2, 3), np.linspace(-1, 1.5, 6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize(
    "arguments",
    [
        ["i.npy", "x.npy"],
        ["x=x.npy", "ids=i.npy"],
        ["x=x.npy", "i.npy"],
        ["both.safetensors"],
        ["numbered.npz"],
        ["i.npy", "one.safetensors"],
        ["x=both.safetensors", "a=b.npy"],
    ],
)
def test_files_as_users_save_them(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("i.npy", IDS.astype(">i4"))
    np.save("a=b.npy", IDS.astype(float))
    np.save("x.npy", np.asfortranarray(X, np.float64))
    np.savez_compressed("numbered.npz", IDS, X)
    safetensors.torch.save_file({"x": torch.tensor(X).bfloat16(), "ids": torch.tensor(IDS)}, "both.safetensors")
    safetensors.torch.save_file({"tensor": torch.tensor(X)}, "one.safetensors")
    for array, parameter, clean in zip(read_inputs(arguments, EXPECTED), EXPECTED, (IDS, X), strict=True):
        np.testing.assert_array_equal(as_array(array, parameter), clean, strict=True)


def test_damaged_files(tmp_path):
    np.savez(tmp_path / "whole.npz", IDS, X)
    for name, data in {"a.npz": (tmp_path / "whole.npz").read_bytes()[:200], "b.safetensors": b"\xff" * 20}.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(FormatError, match=f"{name} is not a"):
            read_inputs([str(tmp_path / name)], EXPECTED)


@pytest.mark.parametrize(
    "value,dtype",
    [
        (np.int64(2**31), "int32"),
        (np.int64(-1), "uint64"),
        (np.uint64(2**63), "int64"),
        (np.int64(2**24 + 1), "float32"),
        (np.float64(0.5), "int64"),
        (np.float32("nan"), "int32"),
        (np.float64(1e39), "float32"),
        (np.int8(2), "bool"),
        (ml_dtypes.bfloat16(1e9), "float16"),
    ],
)
def test_a_cast_that_would_change_a_value_is_refused(value, dtype):
    with pytest.raises(InputError, match="would change its value"):
        as_array(value, Parameter("x", dtype, (), None))
