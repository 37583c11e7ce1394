"""The graph of ATen calls that a .pte stores. `schemas/graph.fbs` describes each field."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, TypeAlias

from vkdelegate.serialization import postfix
from vkdelegate.serialization.errors import FormatError
from vkdelegate.serialization.symbolic import Dim, Expr, Shape, Symbol
from vkdelegate.serialization.tables import Record, schema

GRAPH_VERSION = 1
BACKEND_ID = "VkDelegate"

Precision: TypeAlias = Literal["fp32", "fp16"]


@dataclass(frozen=True)
class WeightData:
    key: str
    dtype: str
    exceeds_half: bool = False


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    dtype: str
    shape: Shape
    data: WeightData | None = None
    equals: Dim | None = None


Argument: TypeAlias = "bool | int | float | str | Value | Expr | tuple[Argument, ...] | None"


@dataclass(frozen=True)
class Node:
    op: str
    arguments: Mapping[str, Argument]
    results: tuple[Value, ...]
    module_path: str = ""


@dataclass(frozen=True)
class Graph:
    precision: Precision
    symbols: tuple[Symbol, ...]
    values: tuple[Value, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    updates: tuple[tuple[Value, Value], ...] = ()


class _Kind(IntEnum):
    NONE = 0
    BOOL = 1
    INTEGER = 2
    REAL = 3
    TEXT = 4
    VALUE = 5
    SIZE = 6
    LIST = 7


def encode_graph(graph: Graph) -> bytes:
    index = {value: position for position, value in enumerate(graph.values)}

    def value_record(value: Value) -> Record:
        record: Record = {"name": value.name, "dtype": value.dtype}
        record["shape"] = postfix.encode_sizes(value.shape, graph.symbols)
        if value.data:
            record.update(data_key=value.data.key, data_dtype=value.data.dtype, exceeds_half=value.data.exceeds_half)
        if value.equals is not None:
            record["equals"] = postfix.encode_sizes([value.equals], graph.symbols)
        return record

    def argument_record(argument: Argument) -> Record:
        match argument:
            case None:
                return {}
            case int():
                return {"kind": _Kind.BOOL if isinstance(argument, bool) else _Kind.INTEGER, "integer": int(argument)}
            case float():
                return {"kind": _Kind.REAL, "real": argument}
            case str():
                return {"kind": _Kind.TEXT, "text": argument}
            case Value():
                return {"kind": _Kind.VALUE, "integer": index[argument]}
            case Expr():
                return {"kind": _Kind.SIZE, "size": postfix.encode_sizes([argument], graph.symbols)}
        return {"kind": _Kind.LIST, "items": [argument_record(item) for item in argument]}

    def node_record(node: Node) -> Record:
        return {
            "op": node.op,
            "arguments": [{"name": name, **argument_record(argument)} for name, argument in node.arguments.items()],
            "results": [index[value] for value in node.results],
            "module_path": node.module_path,
        }

    return schema("graph").encode(
        {
            "version": GRAPH_VERSION,
            "precision": graph.precision,
            "symbols": postfix.encode_symbols(graph.symbols),
            "values": [value_record(value) for value in graph.values],
            "nodes": [node_record(node) for node in graph.nodes],
            "inputs": [index[value] for value in graph.inputs],
            "outputs": [index[value] for value in graph.outputs],
            "updates": [{"state": index[state], "value": index[value]} for state, value in graph.updates],
        }
    )


def decode_graph(data: bytes | memoryview) -> Graph:
    root = schema("graph").decode(memoryview(data), GRAPH_VERSION)
    symbols = postfix.decode_symbols(root["symbols"])

    def value(record: Record) -> Value:
        weight = WeightData(record["data_key"], record["data_dtype"], record["exceeds_half"])
        shape, equals = (postfix.decode_sizes(record[field], symbols) for field in ("shape", "equals"))
        return Value(record["name"], record["dtype"], shape, weight if weight.key else None, next(iter(equals), None))

    values = tuple(map(value, root["values"]))

    def argument(record: Record) -> Any:
        match _Kind(record["kind"]):
            case _Kind.NONE:
                return None
            case _Kind.BOOL:
                return bool(record["integer"])
            case _Kind.VALUE:
                return values[record["integer"]]
            case _Kind.SIZE:
                return postfix.decode_sizes(record["size"], symbols)[0]
            case _Kind.LIST:
                return tuple(map(argument, record["items"]))
            case plain:
                return record[plain.name.lower()]

    def node(record: Record) -> Node:
        arguments = {item["name"]: argument(item) for item in record["arguments"]}
        return Node(record["op"], arguments, tuple(values[i] for i in record["results"]), record["module_path"])

    try:
        return Graph(
            root["precision"],
            symbols,
            values,
            tuple(map(node, root["nodes"])),
            tuple(values[i] for i in root["inputs"]),
            tuple(values[i] for i in root["outputs"]),
            tuple((values[update["state"]], values[update["value"]]) for update in root["updates"]),
        )
    except (IndexError, ValueError) as error:
        raise FormatError("the file is damaged: its graph is inconsistent. Copy or export it again") from error
