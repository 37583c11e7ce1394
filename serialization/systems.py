"""How to install what vkdelegate needs on the system that it finds itself on."""

import contextlib
import platform
import sys
from typing import Literal

Need = Literal["loader", "driver", "compiler", "validation layers"]

_VENDORS_DRIVER = "install the driver from your GPU's maker, which includes Vulkan"
_SDK = "install the Vulkan SDK"
_PACKAGE_MANAGERS = {
    "debian": "sudo apt install",
    "fedora": "sudo dnf install",
    "arch": "sudo pacman -S",
    "macos": "brew install",
    "android": "pkg install",  # Termux
}
_PACKAGES: dict[Need, dict[str, str]] = {
    "loader": {
        "debian": "libvulkan1",
        "fedora": "vulkan-loader",
        "arch": "vulkan-icd-loader",
        "macos": "vulkan-loader molten-vk",
        "android": "vulkan-loader-android",
    },
    "driver": {"debian": "mesa-vulkan-drivers", "fedora": "mesa-vulkan-drivers", "macos": "molten-vk"},
    "compiler": {
        "debian": "glslang-tools",
        "fedora": "glslang",
        "arch": "glslang",
        "macos": "glslang",
        "android": "glslang",
    },
    "validation layers": {
        "debian": "vulkan-validationlayers",
        "fedora": "vulkan-validation-layers",
        "arch": "vulkan-validation-layers",
        "macos": "vulkan-validationlayers",
    },
}
_OTHERWISE: dict[Need, str] = {
    "loader": _VENDORS_DRIVER,
    "driver": _VENDORS_DRIVER,
    "compiler": _SDK,
    "validation layers": _SDK,
}


def _system() -> str:
    if hasattr(sys, "getandroidapilevel"):
        return "android"
    if platform.system() == "Darwin":
        return "macos"
    with contextlib.suppress(OSError):
        release = platform.freedesktop_os_release() if platform.system() == "Linux" else {}
        names = f"{release.get('ID')} {release.get('ID_LIKE')}".split()
        return next((name for name in names if name in _PACKAGE_MANAGERS), "other")
    return "other"


def how_to_install(need: Need) -> str:
    """A clause, such as "run `brew install glslang`"."""
    system = _system()
    packages = _PACKAGES[need].get(system)
    return f"run `{_PACKAGE_MANAGERS[system]} {packages}`" if packages else _OTHERWISE[need]
