"""scripts/test-native runs this with the command that starts a vkdelegate-run for another system."""

import os
import subprocess

import numpy as np
import pytest
import torch
import transformers

from support import assert_matches, exported_bytes, invoke

pytestmark = pytest.mark.drivers


def test_a_text_encoder_runs_from_a_plan_for_the_target_that_the_system_describes(tmp_path):
    def start(*arguments):
        command = [*os.environ["VKDELEGATE_NATIVE_COMMAND"].split(), *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    config = transformers.BertConfig(vocab_size=99, hidden_size=48, intermediate_size=96, num_hidden_layers=1)
    model, ids = transformers.BertModel(config).eval(), torch.randint(99, (1, 19))
    (tmp_path / "model.pte").write_bytes(exported_bytes(model, ids))
    described = start("--target-json")
    assert described.returncode == 0, described.stderr
    (tmp_path / "board.json").write_text(described.stdout)
    invoke("pack", tmp_path / "model.pte", "--target", tmp_path / "board.json", "-o", tmp_path / "model.pte")

    np.save(tmp_path / "идс.npy", ids)
    result = start("model.pte", "идс.npy", "-o", "out", "--cache", "cache")
    assert "plan for board" in result.stdout and list((tmp_path / "cache").iterdir()), result.stderr
    assert_matches([np.load(tmp_path / f"out/output_{n}.npy") for n in range(2)], model(ids))

    np.save(tmp_path / "ids.npy", ids + 99)
    refused = start("model.pte", "ids.npy")
    assert refused.returncode == 1 and "out of range" in refused.stdout + refused.stderr
