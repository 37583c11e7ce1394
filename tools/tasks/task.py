"""What the exports of all tasks share."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_flatten, tree_leaves

from vkdelegate.runtime.tasks.task import Array, Run
from vkdelegate.serialization.errors import ExportError, VkDelegateError
from vkdelegate.serialization.graph import Precision

_AGREEMENT = 1e-4


@dataclass(frozen=True)
class TaskRequest:
    name: str
    batch: int | None
    length: int | None
    precision: Precision

    def refuse_batch(self) -> None:
        if self.batch not in (None, 1):
            raise ExportError("this task runs one input at a time. Leave out --batch")


@dataclass(frozen=True)
class Captured:
    methods: Mapping[str, ExportedProgram]
    appendix: Mapping[str, bytes] = field(default_factory=dict)
    fp32_modules: Sequence[type] = ()


def load_processor(kind: Any, name: str, **options: Any) -> Any:
    """A tokenizer, an image processor or a feature extractor."""
    try:
        return kind.from_pretrained(name, **options)
    except ImportError:
        raise
    except Exception as error:  # transformers raises many kinds
        raise ExportError(
            f"{name} has nothing for {kind.__name__}. Save its processor or tokenizer beside the model. {error}"
        ) from error


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label[number]) for number in range(config.num_labels)]


def trial_sound(length: int) -> Array:
    """Noise that swells, which has every frequency at many levels."""
    return (np.random.default_rng(0).standard_normal(length) * np.geomspace(1e-3, 0.3, length)).astype(np.float32)


def run_of(methods: Mapping[str, ExportedProgram]) -> Run:
    """Runs traces as `Program.run` runs a file, so that checking one needs no Vulkan device."""
    modules = {name: program.module(check_guards=False) for name, program in methods.items()}

    def run(*inputs: Array, method: str = "forward") -> list[Array]:
        results = modules[method](*map(torch.tensor, inputs))
        return [result.numpy().copy() for result in tree_leaves(results)]

    return run


@contextmanager
def _without_advice() -> Iterator[None]:
    """What transformers says of a trial does not concern the user."""
    log = logging.getLogger("transformers")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _agree(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, np.ndarray):
        return ours.shape == theirs.shape and bool(np.linalg.norm(ours - theirs) <= _AGREEMENT * np.linalg.norm(theirs))
    if isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=_AGREEMENT, abs_tol=_AGREEMENT)
    return bool(ours == theirs)


def check_match(name: str, what: str, ours: Callable[[], Any], theirs: Callable[[], Any], fix: str = "") -> None:
    """Refuse the model unless both give the same structure, with the same texts and nearly the same numbers."""
    fix = fix or "Export it without --task, and do those steps yourself"
    try:
        with torch.no_grad(), _without_advice():
            (values, structure), (expected, expected_structure) = tree_flatten(ours()), tree_flatten(theirs())
    except (ImportError, ExportError):
        raise
    except Exception as error:  # a model may raise anything
        cause = error if isinstance(error, VkDelegateError) else f"{type(error).__name__}: {error}"
        raise ExportError(f"the {what} of {name} cannot be compared with transformers' ({cause}). {fix}") from error
    if structure != expected_structure or not all(map(_agree, values, expected)):
        raise ExportError(f"the {what} of {name} would differ from transformers'. {fix}")
