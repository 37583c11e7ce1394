import json
import os

import numpy as np
import pytest
import torch

from support import assert_matches, command


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(6, 4)

    def forward(self, features, offset):
        return self.layer(features) - offset, features > 0


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, model, inputs = tmp_path_factory.mktemp("cli [bold]"), Model(), (torch.randn(3, 6), torch.randn(4))
    torch.export.save(torch.export.export(model, inputs), folder / "model.pt2")
    result = command("export", "model.pt2", "-o", "model.pte", cwd=folder)
    assert result.returncode == 0 and "Lowering" in result.stderr, result.stderr
    np.save(folder / "a.npy", inputs[0])
    np.save(folder / "b.npy", inputs[1])
    np.savez(folder / "named.npz", offset=inputs[1], features=inputs[0])
    np.savez(folder / "misnamed.npz", b=inputs[1], a=inputs[0])
    np.save(folder / "pickled.npy", np.array([{}]))
    return folder, model(*inputs)


def test_run_inspect_and_bench(exported):
    folder, expected = exported
    for files in (["a.npy", "b.npy"], ["named.npz"]):
        result = command("run", "model.pte", *files, "-o", "out.npz", cwd=folder)
        assert result.returncode == 0 and result.stderr.count("Only a software") <= 1
        assert_matches(list(np.load(folder / "out.npz").values()), expected)
    (method,) = json.loads(command("inspect", folder / "model.pte", "--json").stdout)["methods"]
    assert method["inputs"][0] == {"name": "features", "dtype": "float32", "shape": [3, 6]}
    assert "cli [bold]" in command("inspect", folder / "model.pte").stdout
    report = json.loads(command("bench", folder / "model.pte", "--runs", 3, "--json").stdout)
    assert report["runs"] == 3 and 0 < report["min_ms"] <= report["median_ms"]


ERRORS = [
    (["run", "model.pte", "a.npy"], {}, "takes 2 input(s) (features, offset), but got 1"),
    (["run", "model.pte", "b.npy", "a.npy"], {}, "input 'features' must be float32[3, 6], but is float32[4]"),
    (["run", "model.pte", "misnamed.npz"], {}, "Name its arrays: features, offset"),
    (["run", "model.pte", "pickled.npy", "b.npy"], {}, "not a .npy, .npz or .safetensors file of numbers"),
    (["run", "model.pte", "missing.npy"], {}, "cannot read missing.npy"),
    (["run", "model.pt2", "named.npz"], {}, "not an ExecuTorch program"),
    (
        ["run", "model.pte", "named.npz"],
        {"VK_DRIVER_FILES": "/none", "VK_ICD_FILENAMES": "/none"},
        "mesa-vulkan-drivers",
    ),
    (["run", "model.pte", "named.npz"], {"PYTHONPATH": "without_loader"}, "apt install libvulkan1"),
]


def test_errors_name_the_cause_and_leave_no_file(exported):
    folder, _ = exported
    # The vulkan package raises this on import when the loader is missing.
    (folder / "without_loader").mkdir()
    (folder / "without_loader/vulkan.py").write_text("raise OSError('Cannot find Vulkan SDK version.')")
    for arguments, environment, message in ERRORS:
        result = command(*arguments, "-o", "never.npz", cwd=folder, env={**os.environ, **environment})
        assert result.returncode == 1 and message in result.stderr, result.stderr
    assert not (folder / "never.npz").exists()
