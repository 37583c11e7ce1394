"""Runs in two halves, between which the host is free."""

from contextlib import suppress
from typing import Any

from vkdelegate.runtime.execution.executable import Array, Finish
from vkdelegate.runtime.execution.partition import Partition
from vkdelegate.runtime.session import Session
from vkdelegate.runtime.vulkan.api import is_forked
from vkdelegate.serialization.errors import DeviceError, InputError


class Runner:
    """Has one run of a session under way at most. One that nobody finishes is waited for, and its results dropped."""

    def __init__(self, session: Session) -> None:
        self._session, self.is_open = session, True
        self._under_way: Finish | None = None

    def start(self, partition: Partition, inputs: list[Any]) -> Finish:
        """The result only serves to ask whether it still `is_running`."""
        if self._under_way:
            with suppress(InputError):
                self.finish()
        try:
            self._under_way = partition.start(inputs)
        except BaseException as error:
            self._give_up(error)
            raise
        return self._under_way

    def is_running(self, run: Finish | None) -> bool:
        return run is not None and run is self._under_way

    def finish(self) -> list[Array]:
        assert self._under_way
        try:
            results, self._under_way = self._under_way(), None
        except BaseException as error:
            self._give_up(error)
            raise
        return results

    def close(self) -> None:
        if self._under_way and not is_forked():
            with suppress(InputError, DeviceError):
                self.finish()
        self.is_open = False
        self._session.close()

    def _give_up(self, error: BaseException) -> None:
        self._session.device.abandon_work_after(error)
        self._under_way = None
        if isinstance(error, DeviceError):
            self.close()
