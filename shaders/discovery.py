"""Finds the installed shader compilers, and picks the most capable."""

import logging
import os
import shutil
from functools import cache
from pathlib import Path

from vkdelegate.serialization.errors import ToolchainError
from vkdelegate.serialization.systems import how_to_install
from vkdelegate.serialization.target import FEATURES, Target
from vkdelegate.shaders import slang_library
from vkdelegate.shaders.toolchain import Toolchain

Compiler = str | os.PathLike[str] | None

_EXTRA = "install vkdelegate with its [compiler] extra (`pip install '.[compiler]'`)"

_log = logging.getLogger("vkdelegate")
_NAMES = ("glslc", "glslangValidator", "glslang")
_NDK_VARIABLES = ("ANDROID_NDK", "ANDROID_NDK_HOME", "ANDROID_NDK_ROOT")


class NoCompilerError(ToolchainError):
    pass


def installed_compilers(named: Compiler = None) -> list[Toolchain]:
    """The one that is named, or else all that are on PATH, in the Vulkan SDK, the Android NDK and slangpy."""
    if named := named or os.environ.get("VKDELEGATE_COMPILER"):
        path = named if slang_library.NAME in Path(named).name and os.path.isfile(named) else shutil.which(named)
        if not path or not Toolchain(os.path.abspath(path)).works:
            raise ToolchainError(f"'{named}' is not a working shader compiler. Name a glslc or a glslangValidator")
        return [Toolchain(os.path.abspath(path))]
    folders: list[str | Path] = [folder for folder in os.get_exec_path() if folder]
    if sdk := os.environ.get("VULKAN_SDK"):
        folders.append(Path(sdk, "bin"))
    for ndk in filter(None, map(os.environ.get, _NDK_VARIABLES)):
        folders += sorted(Path(ndk).glob("shader-tools/*"))
    found: dict[str, Toolchain] = {}
    for name in _NAMES:
        for path in filter(None, (shutil.which(name, path=folder) for folder in folders)):
            found.setdefault(os.path.realpath(path), Toolchain(os.path.abspath(path)))
    return [*found.values(), *(Toolchain(str(path)) for path in slang_library.installed_libraries())]


def find_toolchain(target: Target, named: Compiler = None) -> Toolchain:
    """The compiler that serves the most of `target`'s features."""
    found = installed_compilers(named)
    for toolchain in found:
        if toolchain.serves(target):
            return toolchain
    working = (toolchain for toolchain in found if toolchain.works)
    best = min(working, key=lambda toolchain: len(toolchain.lost_features(target)), default=None)
    if best is None:
        problem = f"{found[0].path} does not work" if found else "no shader compiler was found"
        raise NoCompilerError(f"{problem}. For a glslang or glslc, {how_to_install('compiler')}, or {_EXTRA}")
    return best


def describe_loss(toolchain: Toolchain, target: Target) -> str | None:
    lost = " or ".join(FEATURES[name] for name in toolchain.lost_features(target))
    return (
        f"{toolchain.path} is too old to use the device's {lost}. Install a newer glslang or glslc, or {_EXTRA}"
        if lost
        else None
    )


@cache
def warn_of_loss(toolchain: Toolchain, target: Target) -> None:
    if loss := describe_loss(toolchain, target):
        _log.warning("%s", loss)
