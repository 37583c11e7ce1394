"""The command line in a Windows Python, under wine."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

from support import ROOT, assert_matches, command
from vkdelegate.backend import export
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.tuning import APPENDIX_ENTRY

pytestmark = [pytest.mark.drivers, pytest.mark.tooling]

WINE = ROOT / ".drivers/wine"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(params=["slangpy", "none"])
def compiler(request):
    return request.param


@pytest.fixture
def windows(compiler, tmp_path):
    folders = [ROOT / ".drivers/path", WINE / "site", *[WINE / "slangpy"] * (compiler == "slangpy")]
    environment = os.environ | {
        "PYTHONPATH": ";".join(f"Z:{folder}" for folder in folders),
        "VKDELEGATE_CACHE": f"Z:{tmp_path / 'cache'}",
    }

    def run(*arguments, status=0):
        program = [ROOT / "scripts/drivers/wine", WINE / "python/python.exe", "-m", "vkdelegate.tools.cli"]
        result = subprocess.run([*program, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == status and "Traceback" not in result.stderr, result.stdout + result.stderr
        return result

    return run


def test_doctor_run_bench_and_tune(windows, compiler, tmp_path):
    report = json.loads(windows("doctor", "--json").stdout)
    assert report["machine"].startswith("Windows") and report["self_test"] == "passed"
    assert [compiler in item["path"] for item in report["compilers"] if item["is_used"]] == [True] * (
        compiler != "none"
    )
    assert "apt install" not in " ".join(report["problems"])

    model, x = nn.Sequential(nn.Linear(96, 128), nn.GELU(), nn.Linear(128, 40)), torch.randn(24, 96)
    export(model, (x,), tmp_path / "model.pte")
    np.save(tmp_path / "x.npy", x)
    if compiler == "none":
        assert "[compiler]" in windows("tune", "model.pte", "-o", "model.pte", status=1).stderr
    else:
        windows("tune", "model.pte", "--quick", "-o", "model.pte")
        assert APPENDIX_ENTRY in ProgramFile(tmp_path / "model.pte").appendix
    messages = windows("run", "model.pte", "x.npy", "-o", "y.npz").stderr
    assert ("several times slower" in messages) == (compiler == "none")
    assert_matches([np.load(tmp_path / "y.npz")["output_0"]], model(x))
    assert "ms" in windows("bench", "model.pte").stdout
    assert not list(tmp_path.glob(".*"))


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    """Its file, and what it generates here."""
    path = tmp_path_factory.mktemp("model") / "language.pte"
    exporting = command("export", LANGUAGE_MODEL, "--task", "text-generation", "--length", "32", "-o", path)
    assert exporting.returncode == 0, exporting.stderr
    return path, command("generate", path, "The capital of France is", "--max-new-tokens", "3").stdout


def test_generate(windows, language_model, tmp_path):
    path, expected = language_model
    shutil.copy(path, tmp_path)
    assert "Paris" in expected
    assert windows("generate", path.name, "The capital of France is", "--max-new-tokens", "3").stdout == expected
