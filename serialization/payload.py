"""What a delegate call holds: a graph, and the plans that were compiled for it ahead of time."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Protocol

from vkdelegate.serialization.errors import FormatError, damaged
from vkdelegate.serialization.files import digest, with_checksum, without_checksum
from vkdelegate.serialization.graph import Graph, decode_graph, encode_graph
from vkdelegate.serialization.plan import Plan, decode_plans, encode_plans
from vkdelegate.serialization.tables import Record, schema
from vkdelegate.serialization.target import Target

PAYLOAD_VERSION = 1
MAX_PAYLOAD_BYTES = 256 << 20


class StoredPlans(NamedTuple):
    """Those for one target."""

    plans: tuple[Plan, ...]
    family: str = ""  # empty if it is not known
    is_tuned: bool = False

    @staticmethod
    def of(target: Target, plans: tuple[Plan, ...], is_tuned: bool = False) -> "StoredPlans":
        return StoredPlans(plans, "" if target.family == "unknown" else target.family, is_tuned)


def encode_payload(graph: Graph, stored: Mapping[str, StoredPlans], arity: Sequence[int] = ()) -> bytes:
    shared: dict[bytes, int] = {}

    def record(target: str, entry: StoredPlans) -> Record:
        numbers = [shared.setdefault(shader.spirv, len(shared)) for plan in entry.plans for shader in plan.shaders]
        bare = [replace(plan, shaders=tuple(replace(x, spirv=b"") for x in plan.shaders)) for plan in entry.plans]
        return {**entry._asdict(), "target": target, "plans": zlib.compress(encode_plans(bare)), "shaders": numbers}

    root = {"version": PAYLOAD_VERSION, "graph": encode_graph(graph), "arity": arity}
    root["stored"] = [record(target, entry) for target, entry in stored.items()]
    root["shaders"] = [{"spirv": zlib.compress(spirv)} for spirv in shared]
    return with_checksum(schema("payload").encode(root))


class GraphSource(Protocol):
    identity: str  # the same only for equal graphs

    def graph(self) -> Graph: ...

    def stored_plans(self) -> dict[str, tuple[Plan, ...]]: ...


class Payload:
    """Verified at once, and decoded only as far as it is used."""

    def __init__(self, data: bytes | memoryview) -> None:
        if len(data) > MAX_PAYLOAD_BYTES:
            raise FormatError(f"the graph and plans take {len(data):,} bytes, and the limit is {MAX_PAYLOAD_BYTES:,}")
        verified = without_checksum(data)
        if verified is None:
            raise damaged("the checksum of its graph and plans is wrong")
        root = schema("payload").decode(verified, PAYLOAD_VERSION)
        self.graph_bytes: bytes = root["graph"]
        self.identity = digest(self.graph_bytes)
        self.arity: tuple[int, ...] = root["arity"]
        self._stored, self._shaders = root["stored"], root["shaders"]

    def graph(self) -> Graph:
        return decode_graph(self.graph_bytes)

    def stored(self) -> dict[str, StoredPlans]:
        """By the names of their targets."""

        @cache
        def spirv(number: int) -> bytes:
            return _inflated(self._shaders[number]["spirv"])

        def entry(record: Record) -> StoredPlans:
            plans, numbers = decode_plans(_inflated(record["plans"])), record["shaders"]
            if numbers:
                if len(numbers) != sum(len(plan.shaders) for plan in plans) or max(numbers) >= len(self._shaders):
                    raise damaged("a plan's shaders are missing")
                code = map(spirv, numbers)
                plans = tuple(
                    replace(plan, shaders=tuple(replace(shader, spirv=next(code)) for shader in plan.shaders))
                    for plan in plans
                )
            return StoredPlans(plans, record["family"], record["is_tuned"])

        return {record["target"]: entry(record) for record in self._stored}

    def stored_plans(self) -> dict[str, tuple[Plan, ...]]:
        return {target: entry.plans for target, entry in self.stored().items()}


def _inflated(data: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(data, MAX_PAYLOAD_BYTES)
    except zlib.error as error:
        raise damaged("a plan cannot be decompressed") from error
