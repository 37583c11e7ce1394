"""Runs exported programs on Vulkan. It needs neither torch nor ExecuTorch."""

from vkdelegate.runtime.bridge import register
from vkdelegate.runtime.generation import Generation, generate
from vkdelegate.runtime.kernel import Kernel, KernelResult
from vkdelegate.runtime.program import Program, load
from vkdelegate.serialization.errors import (
    DeviceError,
    FormatError,
    InputError,
    ToolchainError,
    UnsupportedError,
    VkDelegateError,
)

__all__ = [
    "DeviceError",
    "FormatError",
    "Generation",
    "InputError",
    "Kernel",
    "KernelResult",
    "Program",
    "ToolchainError",
    "UnsupportedError",
    "VkDelegateError",
    "generate",
    "load",
    "register",
]
