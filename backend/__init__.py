"""Exports PyTorch models to .pte files for Vulkan."""

from vkdelegate.backend.custom import register_operator
from vkdelegate.backend.exporter import export
from vkdelegate.serialization.errors import ExportError, VkDelegateError

__all__ = ["ExportError", "VkDelegateError", "export", "register_operator"]
