"""The process's one Vulkan instance."""

import logging
import os
from functools import cache
from typing import Any

from vkdelegate.runtime.vulkan.api import api

VULKAN_1_1 = 1 << 22 | 1 << 12

_validation_log = logging.getLogger("vkdelegate.validation")
_PORTABILITY = "VK_KHR_portability_enumeration"


class Instance:
    """With VKDELEGATE_VALIDATE=1, it runs under the validation layers and logs each of their messages."""

    def __init__(self) -> None:
        vk = api()
        offered = vk.enumerate(vk.vkEnumerateInstanceExtensionProperties, "ExtensionProperties", vk.ffi.NULL)
        is_portable = any(vk.text(item.extensionName) == _PORTABILITY for item in offered)
        validates = os.environ.get("VKDELEGATE_VALIDATE") == "1"
        layers = ["VK_LAYER_KHRONOS_validation"] * validates
        extensions = [_PORTABILITY] * is_portable + ["VK_EXT_debug_utils", "VK_EXT_validation_features"] * validates
        checks = vk.array(
            "VkValidationFeatureEnableEXT", [vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
        )
        validation = vk.struct(
            "ValidationFeaturesEXT", enabledValidationFeatureCount=1, pEnabledValidationFeatures=checks
        )
        info = vk.struct(
            "InstanceCreateInfo",
            pNext=validation if validates else vk.ffi.NULL,
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if is_portable else 0,
            pApplicationInfo=vk.struct("ApplicationInfo", apiVersion=VULKAN_1_1),
            enabledLayerCount=len(layers),
            ppEnabledLayerNames=vk.strings(layers),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=vk.strings(extensions),
        )
        created = vk.ffi.new("VkInstance *")
        vk.check(vk.vkCreateInstance(info, vk.ffi.NULL, created), "start")
        self.handle = created[0]
        if validates:
            self._listen()

    def _listen(self) -> None:
        vk = api()

        def report(_severity: int, _kind: int, message: Any, _user: Any) -> int:
            _validation_log.error("%s", vk.text(message.pMessage))
            return 0

        self._callback = vk.ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", report)
        info = vk.struct(
            "DebugUtilsMessengerCreateInfoEXT",
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
            pfnUserCallback=self._callback,
        )
        create = vk.extension_function(self.handle, "vkCreateDebugUtilsMessengerEXT")
        messenger = vk.ffi.new("VkDebugUtilsMessengerEXT *")
        vk.check(create(self.handle, info, vk.ffi.NULL, messenger), "listen to the validation layers")


@cache
def instance() -> Instance:
    return Instance()
