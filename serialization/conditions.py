"""What a model requires of its dynamic sizes, beyond their bounds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vkdelegate.serialization import postfix
from vkdelegate.serialization.symbolic import Dim, Symbol
from vkdelegate.serialization.tables import Record


@dataclass(frozen=True)
class Condition:
    margin: Dim  # at least 0 where the condition holds
    text: str


def encode_conditions(conditions: Iterable[Condition], symbols: Sequence[Symbol]) -> list[Record]:
    return [{"margin": postfix.encode_sizes([item.margin], symbols), "text": item.text} for item in conditions]


def decode_conditions(records: Iterable[Record], symbols: Sequence[Symbol]) -> tuple[Condition, ...]:
    return tuple(Condition(postfix.decode_sizes(item["margin"], symbols)[0], item["text"]) for item in records)
