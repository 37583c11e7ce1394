"""Every error that vkdelegate raises on purpose."""


class VkDelegateError(Exception):
    """The base class. Its message names the cause and, where there is one, the fix."""


class FormatError(VkDelegateError):
    """A file is missing, damaged, or not one that this version reads."""


class InputError(VkDelegateError):
    """The arguments of a call do not fit the model or the function."""


class UnsupportedError(VkDelegateError):
    """An operator or model cannot be expressed, or needs what the device lacks."""


class ExportError(VkDelegateError):
    """A model could not be captured or written."""


class ToolchainError(VkDelegateError):
    """No shader compiler was found, or it rejected a shader."""


class DeviceError(VkDelegateError):
    """The Vulkan loader, driver or device is missing or has failed."""


def damaged(symptom: str) -> FormatError:
    return FormatError(f"the file is truncated or damaged: {symptom}. Copy or export it again")
