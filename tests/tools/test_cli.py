import json
import os
import re
import tempfile

import numpy as np
import pytest
import torch

from support import ROOT, assert_matches, command, first_on_path, invoke
from vkdelegate.runtime import ToolchainError, VkDelegateError, load
from vkdelegate.tools.commands.common import needing_torch
from vkdelegate.tools.console import printable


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
    np.savez(folder / "numbered.npz", arr_1=inputs[1], arr_0=inputs[0])
    (folder / "photo.jpg").write_bytes(b"\xff\xd8\xff\xe0")
    (folder / "quoted.json").write_text('{"target": {"version": "1"}}')
    np.save(folder / "pickled.npy", np.array([{}]))
    return folder, model(*inputs)


def test_run_inspect_and_bench(exported):
    folder, expected = exported
    for files in (["a.npy", "b.npy"], ["named.npz"], ["numbered.npz"]):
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
    (["run", "model.pte", "photo.jpg", "b.npy"], {}, "a photo or a recording has to be decoded first"),
    (["run", "model.pte", "named.npz", "--profile", "quoted.json"], {}, "'version' must be a number"),
    (["run", "model.pte", "\x1b[2J.npy"], {}, "cannot read ?[2J.npy"),
    (["run", "model.pte", "missing.npy"], {}, "cannot read missing.npy"),
    (["run", "model.pt2", "named.npz"], {}, "not an ExecuTorch program"),
    (
        ["run", "model.pte", "named.npz"],
        {"VK_DRIVER_FILES": "/none", "VK_ICD_FILENAMES": "/none"},
        "mesa-vulkan-drivers",
    ),
    (["run", "model.pte", "named.npz"], first_on_path("without_loader"), "apt install libvulkan1"),
]


def test_errors_name_the_cause_and_leave_no_file(exported):
    folder, _ = exported
    # The vulkan package raises this on import when the loader is missing.
    (folder / "without_loader").mkdir()
    (folder / "without_loader/vulkan.py").write_text("raise OSError('Cannot find Vulkan SDK version.')")
    for arguments, environment, message in ERRORS:
        result = command(*arguments, "-o", "never.npz", cwd=folder, env={**os.environ, **environment})
        assert result.returncode == 1 and message in result.stderr and "allow_pickle" not in result.stderr, (
            result.stderr
        )
    assert not (folder / "never.npz").exists()


@pytest.mark.parametrize(
    "arguments,message",
    [
        (["run", "model.pte", "a.npy", "b.npy", "-o", "model.pte"], "would destroy"),
        (["run", "model.pte", "features=a.npy", "b.npy", "-o", "a.npy"], "would destroy"),
        (["profile", "model.pte", "--trace", "model.pte"], "would destroy"),
        (["export", "model.pt2", "-o", "model.pt2"], "would destroy"),
        (["run", "model.pte", "a.npy", "b.npy", "-o", "."], "name a file in a folder that exists"),
        (["export", "model.gguf", "-o", "never.pte"], "For a GGUF"),
    ],
)
def test_a_wrong_file_is_refused_before_any_work(exported, arguments, message, monkeypatch):
    monkeypatch.chdir(folder := exported[0])
    (folder / "model.gguf").write_bytes(b"GGUF")
    before = {path: path.read_bytes() for path in folder.glob("*.*")}
    with pytest.raises(VkDelegateError, match=message):
        invoke(*arguments)
    assert {path: path.read_bytes() for path in folder.glob("*.*")} == before


def test_a_package_that_one_model_needs_is_named():
    with (
        pytest.raises(VkDelegateError, match="missing or broken: This model requires the timm library"),
        needing_torch("exporting"),
    ):
        raise ImportError("\nThis model requires the timm library")


def test_no_temporary_folder(exported, tmp_path, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path))
    monkeypatch.delenv("VKDELEGATE_COMPILER", raising=False)  # slangpy's needs no folder
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(ToolchainError, match="Set TMPDIR"):
        load(exported[0] / "model.pte")


def test_only_characters_that_drive_a_terminal_are_replaced():
    ordinary = "a\u00a0b\u3000c\u200c\u200d\t\n"
    assert printable(f"{ordinary}\x1b\x9b\r\u202e") == f"{ordinary}????"


def test_text_that_the_output_cannot_encode_is_escaped(exported, tmp_path):
    (tmp_path / "模型.pte").symlink_to(exported[0] / "model.pte")
    result = command("inspect", tmp_path / "模型.pte", env={**os.environ, "PYTHONIOENCODING": "cp1252"})
    assert result.returncode == 0 and r"\u6a21\u578b.pte" in result.stdout


def test_the_version_is_the_projects():
    (number,) = re.findall(r'(?m)^version = "(.+)"', (ROOT / "pyproject.toml").read_text())
    assert invoke("--version") == f"vkdelegate {number}\n"
