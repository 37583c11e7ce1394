"""The micro pipeline."""

import runpy

import numpy as np
import pytest

from support import ROOT
from vkdelegate.runtime import InputError, Kernel, ToolchainError, UnsupportedError

SOURCE = """#version 450
layout(local_size_x_id = 0) in;
layout(constant_id = 1) const int STEP = 1;
layout(push_constant) uniform Push { uint count; vec2 line; };
layout(binding = 0) readonly buffer X { int x[]; };
layout(binding = 2) writeonly buffer Y { float y[]; };
void main() {
  uint i = gl_GlobalInvocationID.x;
  if (i < count) y[i] = float(x[i] * STEP) * line.x + line.y;
}"""
X, Y, PUSH = np.arange(70, dtype=np.int32), np.zeros(70, np.float32), {"count": 70, "line": [0.5, 1]}


def test_the_example_in_the_docs(capsys):
    example = ROOT / "examples/micro_kernel.py"
    result = runpy.run_path(str(example))["result"]
    np.testing.assert_array_equal(result.outputs["y"], 1 + 2 * np.arange(100_000))
    assert result.seconds > 0 and " us" in capsys.readouterr().out
    assert example.read_text().partition("\n\n")[2] in (ROOT / "docs/lab.md").read_text()


def test_the_interface_comes_from_reflection():
    kernel = Kernel(SOURCE, constants={0: 32, "STEP": 3})
    assert kernel.workgroup_size == (32, 1, 1) and kernel.buffers == ("x", "y")
    outputs = kernel.run([X, Y], groups=3, push=PUSH, seconds=0.01, timer="wall").outputs
    assert list(outputs) == ["y"] and not Y.any()
    np.testing.assert_array_equal(outputs["y"], X * 1.5 + 1)


def test_a_mismatch_is_named():
    kernel = Kernel(SOURCE, constants={0: 32})
    for message, changes in {
        "needs the buffer 'y'": {"buffers": {"x": X}},
        "'x' holds int32, but its array is float32": {"buffers": [Y, Y]},
        "has no push constant 'size'": {"push": PUSH | {"size": 1}},
        "'line' needs 2 numbers": {"push": PUSH | {"line": [1, 2, 3]}},
        "not within the device's": {"groups": 1 << 32},
    }.items():
        with pytest.raises(InputError, match=message):
            kernel.run(**{"buffers": [X, Y], "groups": 3, "push": PUSH} | changes)
    with pytest.raises(InputError, match="has no specialization constant 'SPEED'"):
        Kernel(SOURCE, constants={"SPEED": 1})
    with pytest.raises(UnsupportedError, match="workgroups of"):
        Kernel(SOURCE, constants={0: 1 << 20})


def test_a_compile_error_gives_the_templates_line(tmp_path):
    lines = ["#version 450", "{% for n in range(9) %}", "const int c{{ n }} = 1;", "{% endfor %}", "int bad = typo;"]
    (tmp_path / "bad.glsl").write_bytes("\r\n".join([*lines, "void main() {}"]).encode("utf-8-sig"))
    with pytest.raises(ToolchainError, match=r"(?s):5:.*typo"):
        Kernel(tmp_path / "bad.glsl")
