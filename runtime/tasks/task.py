"""What the tasks share."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from vkdelegate.serialization.errors import ToolchainError, UnsupportedError
from vkdelegate.serialization.task_model import TaskModel
from vkdelegate.shaders.toolchain import Progress

Array = NDArray[Any]
Run = Callable[..., list[Array]]  # as `Program.run`
Model = TypeVar("Model", bound=TaskModel)


def no_progress(stage: str, done: int, total: int) -> None:
    pass


@dataclass
class Task(Generic[Model]):
    """The steps around a model's methods. Export runs the same steps around its trace, to check them."""

    model: Model
    run: Run
    progress: Progress = no_progress

    def each(self, inputs: Any, answer: Callable[[Any], Any], stage: str) -> Any:
        """The answer to one input, or a list of answers to a list."""
        if not isinstance(inputs, list | tuple):
            return answer(inputs)
        answers = []
        for done, item in enumerate(inputs):
            self.progress(stage, done, len(inputs))
            answers.append(answer(item))
        return answers


def library(name: str, package: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ToolchainError(
            f"this task needs {package}. Install it, or vkdelegate's [{extra}] extra: `pip install {package}`"
        ) from error


def finite(result: Array) -> Array:
    if not np.isfinite(result).all():
        raise UnsupportedError("the model's result is not finite. If it overflows in fp16, export it in fp32")
    return result
