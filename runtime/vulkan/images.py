"""3-D images of 32-bit words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.memory import Placement, allocate_memory

WHOLE_IMAGE = (1, 0, 1, 0, 1)  # a VkImageSubresourceRange: the colour aspect, with one level and one layer


@dataclass(frozen=True)
class Image:
    handle: Any
    view: Any
    extent: tuple[int, ...]


def create_images(scope: Scope, shapes: Sequence[tuple[int, ...]]) -> list[Image]:
    """A shape is the words in a texel, then width, height and depth. Call `Recording.prepare_images` before use."""
    device, vk = scope.device, scope.device.vk
    usage = vk.VK_IMAGE_USAGE_STORAGE_BIT | vk.VK_IMAGE_USAGE_SAMPLED_BIT
    usage |= vk.VK_IMAGE_USAGE_TRANSFER_SRC_BIT | vk.VK_IMAGE_USAGE_TRANSFER_DST_BIT
    images = []
    for words, *extent in shapes:
        texel = vk.VK_FORMAT_R32G32B32A32_UINT if words == 4 else vk.VK_FORMAT_R32_UINT
        image = scope.create(
            "Image",
            imageType=vk.VK_IMAGE_TYPE_3D,
            format=texel,
            extent=extent,
            mipLevels=1,
            arrayLayers=1,
            samples=1,
            usage=usage,
        )
        needs = vk.struct("MemoryRequirements")
        vk.vkGetImageMemoryRequirements(device.handle, image, needs)
        memory, _ = allocate_memory(scope, needs, Placement.DEVICE)
        device.check(vk.vkBindImageMemory(device.handle, image, memory, 0), "bind memory")
        view = scope.create(
            "ImageView", image=image, viewType=vk.VK_IMAGE_VIEW_TYPE_3D, format=texel, subresourceRange=WHOLE_IMAGE
        )
        images.append(Image(image, view, tuple(extent)))
    return images
