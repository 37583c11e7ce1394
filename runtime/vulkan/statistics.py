"""What a driver's compiler says about a pipeline, through VK_KHR_pipeline_executable_properties."""

from typing import Any

from vkdelegate.runtime.vulkan.device import Device
from vkdelegate.runtime.vulkan.instance import instance
from vkdelegate.runtime.vulkan.pipelines import Pipeline

_VALUE_FIELDS = ("b32", "i64", "u64", "f64")  # by VkPipelineExecutableStatisticFormatKHR


def capture_flags(device: Device, with_listing: bool) -> int:
    """For creating the pipeline."""
    vk = device.vk
    listing = vk.VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR if with_listing else 0
    return vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR | listing if device.adapter.reports_statistics else 0


def _query(device: Device, pipeline: Pipeline, what: str) -> tuple[Any, Any]:
    function = device.vk.extension_function(instance().handle, f"vkGetPipelineExecutable{what}KHR")
    return function, device.vk.struct("PipelineExecutableInfoKHR", pipeline=pipeline.handle)


def statistics_of(device: Device, pipeline: Pipeline) -> dict[str, float]:
    """Under the driver's own names."""
    if not device.adapter.reports_statistics:
        return {}
    function, executable = _query(device, pipeline, "Statistics")
    items = device.vk.enumerate(function, "PipelineExecutableStatisticKHR", device.handle, executable)
    return {device.vk.text(item.name): getattr(item.value, _VALUE_FIELDS[item.format]) for item in items}


def listing_of(device: Device, pipeline: Pipeline) -> str:
    """Each form of the code that the driver shows, as text."""
    if not device.adapter.reports_statistics:
        return ""
    vk, kind = device.vk, "PipelineExecutableInternalRepresentationKHR"
    function, executable = _query(device, pipeline, "InternalRepresentations")
    forms = vk.array(f"Vk{kind}", vk.enumerate(function, kind, device.handle, executable))
    texts = [vk.ffi.new("char[]", form.dataSize + 1) for form in forms]
    for form, text in zip(forms, texts):
        form.pData = text
    device.check(function(device.handle, executable, vk.ffi.new("uint32_t *", len(forms)), forms), "list a pipeline")
    return "".join(f"== {vk.text(form.name)}\n{vk.text(text)}\n" for form, text in zip(forms, texts) if form.isText)
