"""Compiles the shaders of runtime/checks, which have to run where there is no compiler. It needs a recent glslang."""

from pathlib import Path

from vkdelegate.serialization.target import FEATURES, Target
from vkdelegate.shaders.discovery import find_toolchain

if __name__ == "__main__":
    toolchain = find_toolchain(Target(tuple(FEATURES)))
    for source in (Path(__file__).parent.parent / "runtime/checks").glob("*.comp"):
        (spirv,) = toolchain.compile([source.read_text()])
        source.with_suffix(".spv").write_bytes(spirv)
