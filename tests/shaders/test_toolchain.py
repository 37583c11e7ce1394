import shutil

import pytest
import torch

from support import Traced
from vkdelegate.serialization.errors import ToolchainError
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.toolchain import find_toolchain


@pytest.mark.parametrize("compiler", ["glslc", "glslangValidator"])
def test_either_compiler_alone_is_enough(compiler, tmp_path, monkeypatch):
    traced = Traced(lambda x: (x @ x).softmax(0), torch.randn(5, 5))
    (tmp_path / compiler).symlink_to(shutil.which(compiler))
    monkeypatch.setenv("PATH", str(tmp_path))
    traced.check()
    with pytest.raises(ToolchainError, match=r"2 void main\(\) \{ oops; \}"):
        find_toolchain(Target()).compile(["#version 450\nvoid main() { oops; }"])
