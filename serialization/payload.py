"""What a delegate call holds: a graph, and the plans that were compiled for it at export."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Protocol

from vkdelegate.serialization.errors import FormatError, damaged
from vkdelegate.serialization.files import digest, with_checksum, without_checksum
from vkdelegate.serialization.graph import Graph, decode_graph, encode_graph
from vkdelegate.serialization.plan import Plan, decode_plans, encode_plans
from vkdelegate.serialization.tables import schema

PAYLOAD_VERSION = 1
MAX_PAYLOAD_BYTES = 256 << 20


def encode_payload(graph: Graph, plans: Mapping[str, Sequence[Plan]], arity: Sequence[int] = ()) -> bytes:
    stored = [{"target": name, "plans": zlib.compress(encode_plans(own))} for name, own in plans.items()]
    record = {"version": PAYLOAD_VERSION, "graph": encode_graph(graph), "stored": stored, "arity": arity}
    return with_checksum(schema("payload").encode(record))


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
        self._stored = {item["target"]: item["plans"] for item in root["stored"]}

    def graph(self) -> Graph:
        return decode_graph(self.graph_bytes)

    def stored_plans(self) -> dict[str, tuple[Plan, ...]]:
        try:
            plain = {
                name: zlib.decompressobj().decompress(data, MAX_PAYLOAD_BYTES) for name, data in self._stored.items()
            }
        except zlib.error as error:
            raise damaged("a plan cannot be decompressed") from error
        return {name: decode_plans(data) for name, data in plain.items()}
