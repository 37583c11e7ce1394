"""Paths that only some devices take, forced on whichever device is here."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from support import Traced
from vkdelegate.runtime import executable, launches, transfers, weights
from vkdelegate.runtime.vulkan import memory


def model():
    return nn.Sequential(nn.Linear(40, 70), nn.LayerNorm(70), nn.Linear(70, 9))


def test_staged_transfers_and_split_submissions(monkeypatch):
    def allocate(scope, sizes, placement):
        """As on a discrete GPU, where device memory is not mapped and host memory is not the device's."""
        regions = memory.allocate(scope, sizes, placement)
        if placement == memory.Placement.DEVICE:
            return [replace(region, host=np.empty(0, np.uint8)) for region in regions]
        return [replace(region, is_on_device=False) for region in regions]

    for module in (executable, weights):
        monkeypatch.setattr(module, "allocate", allocate)
    monkeypatch.setattr(weights, "is_unified", lambda device: False)
    monkeypatch.setattr(transfers, "_STAGING_BYTES", 4096)
    monkeypatch.setattr(executable, "_LARGEST_DIRECT_OUTPUT", 0)
    monkeypatch.setattr(launches, "_WORK_PER_SUBMISSION", {})
    monkeypatch.setattr(launches, "_WORK_PER_SUBMISSION_ELSEWHERE", 50_000)
    Traced(model(), torch.randn(50, 40)).check((torch.randn(50, 40),))
