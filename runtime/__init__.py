"""Runs exported programs on Vulkan. It needs neither torch nor ExecuTorch."""

from vkdelegate.runtime.execution.device_arrays import DeviceArray
from vkdelegate.runtime.executorch.bridge import register
from vkdelegate.runtime.kernel import Kernel, KernelResult
from vkdelegate.runtime.program import Program, load
from vkdelegate.runtime.tasks.generation import Generation, generate
from vkdelegate.runtime.tasks.pipelines import Pipeline, pipeline
from vkdelegate.serialization.errors import (
    DeviceError,
    FormatError,
    InputError,
    ToolchainError,
    UnsupportedError,
    VkDelegateError,
)

__all__ = [
    "DeviceArray",
    "DeviceError",
    "FormatError",
    "Generation",
    "InputError",
    "Kernel",
    "KernelResult",
    "Pipeline",
    "Program",
    "ToolchainError",
    "UnsupportedError",
    "VkDelegateError",
    "generate",
    "load",
    "pipeline",
    "register",
]
