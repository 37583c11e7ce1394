"""The compiler of the [compiler] extra, and what MoltenVK's translator makes of the kernels."""

import re
import subprocess

import pytest

from driver_models import int4_decoder
from kernel_cases import CASES, case
from support import ROOT, no_compiler
from vkdelegate.runtime.options import Options
from vkdelegate.serialization.errors import ToolchainError
from vkdelegate.serialization.profiles import PROFILES
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.target import FEATURES, Target
from vkdelegate.shaders.discovery import find_toolchain
from vkdelegate.tools.auditing import plans_of

pytestmark = [pytest.mark.drivers, pytest.mark.tooling]


def test_slangpy_alone_compiles_every_feature(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / ".drivers/slangpy")
    cases = list(map(case, CASES))
    with no_compiler():
        toolchain = find_toolchain(Target())
        assert "slangpy" in toolchain.path and not toolchain.lost_features(Target(tuple(FEATURES)))
        for traced in cases:
            traced.check()
        with pytest.raises(ToolchainError, match=r"line 2: void main\(\) \{ oops; \}"):
            toolchain.compile(["#version 450\nvoid main() { oops; }"])


def test_metal_decodes_weights_with_plain_arithmetic(tmp_path):
    int4_decoder(tmp_path / "model.pte", "fp16")
    plans = plans_of(ProgramFile(tmp_path / "model.pte"), "", PROFILES["moltenvk"], Options())
    for shader in {shader for plan in plans for shader in plan.shaders if shader.name.startswith("mat")}:
        command = ["spirv-cross", "--msl", "-"]
        metal = subprocess.run(command, input=shader.spirv, capture_output=True, check=True).stdout.decode()
        hot = re.findall(r"(?ms)^\w+ (?:\w*load_\w+|\w*_product|code_to_float|accumulate|multiply)\(.*?^}", metal)
        assert hot and not any("spvF" in function for function in hot), shader.name
