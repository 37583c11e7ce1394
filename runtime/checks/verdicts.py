"""Asks each device and driver the questions once, and keeps from it the features that it gets wrong."""

import logging
import struct
from functools import cache
from importlib import resources

import numpy as np

from vkdelegate.runtime.checks.questions import CONTROL, QUESTIONS
from vkdelegate.runtime.options import DEFAULT_TIMEOUT
from vkdelegate.runtime.vulkan.adapter import Adapter
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.descriptors import create_descriptor_sets
from vkdelegate.runtime.vulkan.device import Device, Scope
from vkdelegate.runtime.vulkan.memory import Placement, allocate
from vkdelegate.runtime.vulkan.pipelines import create_layout, create_pipeline
from vkdelegate.serialization.cache import read_cache, write_cache
from vkdelegate.serialization.errors import DeviceError
from vkdelegate.serialization.files import digest
from vkdelegate.serialization.plan import Shader
from vkdelegate.serialization.target import FEATURES, Target

_log = logging.getLogger("vkdelegate")
_verdicts: dict[Adapter, list[str]] = {}


@cache
def _spirv(name: str) -> bytes:
    return (resources.files(__package__) / f"{name}.spv").read_bytes()


def _key(adapter: Adapter) -> str:
    driver = adapter.driver_name, str(adapter.properties.driverVersion), bytes(adapter.properties.pipelineCacheUUID)
    return digest(adapter.name, *driver, repr(adapter.target), *map(_spirv, QUESTIONS))


def known_faults(adapter: Adapter) -> list[str] | None:
    """The features that gave a wrong answer, or None if the device has not been asked."""
    if adapter in _verdicts:
        return _verdicts[adapter]
    stored = read_cache("checks", _key(adapter))
    return None if stored is None else stored.decode().split()


def trusted_target(device: Device) -> Target:
    adapter = device.adapter
    if adapter not in _verdicts:
        known = known_faults(adapter)
        _verdicts[adapter] = _ask(device) if known is None else known
        if _verdicts[adapter]:
            _log.warning("%s", describe_faults(adapter))
    return adapter.target.without(*_verdicts[adapter])


def describe_faults(adapter: Adapter) -> str:
    features = " and ".join(FEATURES[name] for name in known_faults(adapter) or ())
    return f"{adapter.name} gave wrong answers with {features}, so models will do without. Update its driver"


def _ask(device: Device) -> list[str]:
    names = [name for name in QUESTIONS if name == CONTROL or name in device.adapter.target.features]
    wrong = [name for name in names if not _is_right(device, name)]
    if CONTROL in wrong:  # which says nothing about any one feature
        _log.warning(
            "%s fails the simplest check, so its results cannot be trusted. Update its driver", device.adapter.name
        )
        return []
    write_cache("checks", _key(device.adapter), " ".join(wrong).encode())
    return wrong


def _is_right(device: Device, name: str) -> bool:
    given, answer, constants, subgroup_size = QUESTIONS[name](device.adapter.target)
    shader = Shader(name, _spirv(name), "bb", subgroup_size)
    specialized = {number: struct.pack("i", value) for number, value in enumerate(constants)}
    with Scope(device) as scope:
        layout = create_layout(scope, shader.bindings, 0)
        try:
            pipeline = create_pipeline(scope, shader, layout, f"the check of {name}", device.vk.ffi.NULL, specialized)
        except DeviceError as error:
            if device.is_lost or "OUT_OF" in str(error):  # which may be otherwise next time
                raise
            return False
        regions = source, result = allocate(scope, [given.nbytes, answer.nbytes], Placement.HOST)
        source.host[:], result.host[:] = given.ravel().view(np.uint8), 0
        recording = Recording(scope)
        (bindings,) = create_descriptor_sets(scope, [pipeline], [regions])
        recording.bind(pipeline, bindings, b"")
        recording.dispatch((1, 1, 1))
        recording.finish()
        recording.run(DEFAULT_TIMEOUT)
        return np.array_equal(result.host.view(answer.dtype), answer.ravel(), equal_nan=True)
