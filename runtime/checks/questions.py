"""For each shader of this folder, its input and the one right answer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkdelegate.serialization.target import Target

_THREADS = 128


class Question(NamedTuple):
    given: NDArray[Any]
    answer: NDArray[Any]
    constants: tuple[int, ...] = ()  # specialization constants, by their ids
    subgroup_size: int = 0


def _integers(largest: int, *shape: int) -> NDArray[np.int64]:
    """They look random, without the time that importing a generator takes."""
    count = int(np.prod(shape))
    return (np.arange(count, dtype=np.int64) ** 2 * 7919 // 13 % (2 * largest) - largest).reshape(shape)


def _control(target: Target) -> Question:
    given = _integers(1000, _THREADS).astype(np.int32)
    return Question(given, given + 1)


def _subgroups(target: Target) -> Question:
    given, size = _integers(1000, _THREADS).astype(np.int32), target.subgroup_size
    return Question(given, given.reshape(-1, size).sum(1, np.int32).repeat(size), (size,), size)


def _integer_dot(target: Target) -> Question:
    given = _integers(128, _THREADS, 2, 4)
    left, right = given[:, 0], given[:, 1]
    return Question(given.astype(np.int8), np.stack([left * right, left * (right % 256)], 1).sum(2, np.int32))


def _float16(target: Target) -> Question:
    given = _integers(30, _THREADS, 4, 2) / 4  # whose products and sums are exact
    return Question(given.astype(np.float16), (given[:, 0] * given[:, 1] + given[:, 2]).astype(np.float32))


def _special_floats(target: Target) -> Question:
    given = np.resize(np.array([np.nan, np.inf, -np.inf, 1, -1], np.float32), _THREADS)
    columns = np.where(np.isfinite(given), 0, np.nan), np.where(given < 0, 0, given), np.isnan(given), np.isinf(given)
    return Question(given, np.stack(columns, 1).astype(np.float32))


def _cooperative_matrix(target: Target) -> Question:
    (m, n, k), size = target.matrix_shape, target.subgroup_size
    given = _integers(100, m + n, k)  # whose sums are exact in single, and not in half
    return Question(given.astype(np.float16), (given[:m] @ given[m:].T + 1).astype(np.float32), (size, m, n, k), size)


CONTROL = "control"
QUESTIONS: dict[str, Callable[[Target], Question]] = {
    CONTROL: _control,
    "subgroups": _subgroups,
    "integer_dot": _integer_dot,
    "float16": _float16,
    "special_floats": _special_floats,
    "cooperative_matrix": _cooperative_matrix,
}
