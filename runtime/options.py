"""The choices that `load` takes."""

import os
from dataclasses import dataclass
from typing import get_args

from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.graph import StorageKind
from vkdelegate.serialization.profiles import find_target
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.discovery import Compiler
from vkdelegate.shaders.toolchain import Progress

DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class Options:
    device: int | str | None = None
    profile: str | os.PathLike[str] | None = None
    compiler: Compiler = None
    storage: StorageKind | None = None
    timeout: float = DEFAULT_TIMEOUT
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if self.storage not in (None, *get_args(StorageKind)):
            raise InputError(f"storage must be 'buffer' or 'texture', but is {self.storage!r}")
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise InputError(f"timeout must be a positive number of seconds, but is {self.timeout!r}")

    def restrict(self, device: Target) -> Target:
        profile = self.profile or os.environ.get("VKDELEGATE_PROFILE")
        return device.restricted_to(find_target(profile)) if profile else device
