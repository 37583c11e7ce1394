"""What differs on other systems than this one."""

import mmap
import platform
import sys
from types import SimpleNamespace

import pytest
import torch

from support import assert_matches
from vkdelegate.backend import export
from vkdelegate.runtime import load
from vkdelegate.runtime.vulkan import api
from vkdelegate.serialization import systems
from vkdelegate.serialization.errors import DeviceError


@pytest.mark.parametrize(
    ("system", "release", "advice"),
    [
        ("Linux", {"ID": "ubuntu", "ID_LIKE": "debian"}, "sudo apt install libvulkan1"),
        ("Linux", {"ID": "rocky", "ID_LIKE": "rhel centos fedora"}, "sudo dnf install vulkan-loader"),
        ("Linux", {"ID": "void"}, "your GPU's maker"),
        ("Darwin", {}, "brew install vulkan-loader molten-vk"),
        ("Windows", {}, "your GPU's maker"),
    ],
)
def test_advice_fits_the_system(system, release, advice, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: release)
    assert advice in systems.how_to_install("loader")


@pytest.mark.parametrize("name", ["libvulkan.so", "/opt/homebrew/lib/libvulkan.1.dylib"])
def test_a_loader_that_the_package_does_not_know_is_found(name, monkeypatch):
    ffi, loader = api.api().ffi, api.api().lib

    def dlopen(wanted):
        if wanted != name:
            raise OSError(wanted)
        return loader

    monkeypatch.delitem(sys.modules, "vulkan")
    monkeypatch.delitem(sys.modules, "vulkan._vulkan")
    monkeypatch.setitem(
        sys.modules, "vulkan._vulkancache", SimpleNamespace(ffi=SimpleNamespace(dlopen=dlopen, typeof=ffi.typeof))
    )
    assert api.Api().lib is loader


def test_a_32_bit_python_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "maxsize", (1 << 31) - 1)
    with pytest.raises(DeviceError, match="Install a 64-bit Python"):
        api.Api()


def test_a_file_loads_where_pages_cannot_be_dropped(tmp_path, monkeypatch):
    model, x = torch.nn.Linear(64, 64), torch.randn(2, 64)
    export(model, (x,), tmp_path / "model.pte")
    monkeypatch.delattr(mmap, "MADV_DONTNEED")
    with load(tmp_path / "model.pte") as program:
        assert_matches(program.run(x.numpy()), model(x))
