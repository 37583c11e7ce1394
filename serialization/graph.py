"""The graph of ATen calls that a .pte stores. `schemas/graph.fbs` describes each field."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, TypeAlias, get_args

from vkdelegate.serialization import postfix
from vkdelegate.serialization.conditions import Condition, decode_conditions, encode_conditions
from vkdelegate.serialization.dtypes import BITS, COMPLEX, NUMPY_DTYPES
from vkdelegate.serialization.errors import FormatError, damaged
from vkdelegate.serialization.symbolic import Dim, Expr, Shape, Symbol, symbols_in
from vkdelegate.serialization.tables import Record, schema

GRAPH_VERSION = 2
BACKEND_ID = "VkDelegate"
EXECUTORCH_BACKEND_ID = "VulkanBackend"
CUSTOM_VARIANTS = "#variants"
MAX_NODES = 100_000
MAX_RANK = 32
MAX_ELEMENTS = (1 << 31) - 1  # shaders address them with 32-bit signed integers

Precision: TypeAlias = Literal["fp32", "fp16", "fp16-fast"]
Recipe: TypeAlias = Literal["int8", "int4", "int4-mixed", "8da4w"]
StorageKind: TypeAlias = Literal["buffer", "texture"]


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

    @property
    def real_form(self) -> tuple[Shape, str]:
        """The shape and dtype that kernels see."""
        return ((*self.shape, 2), "float32") if self.dtype == COMPLEX else (self.shape, self.dtype)


Argument: TypeAlias = "bool | int | float | str | Value | Expr | tuple[Argument, ...] | None"


@dataclass(frozen=True)
class Node:
    op: str
    arguments: Mapping[str, Argument]
    results: tuple[Value, ...]
    module_path: str = ""
    is_single: bool = False

    @property
    def operands(self) -> list[Value]:
        return list(_values_in(tuple(self.arguments.values())))


def _values_in(argument: Argument) -> Iterator[Value]:
    if isinstance(argument, Value):
        yield argument
    elif isinstance(argument, tuple):
        for item in argument:
            yield from _values_in(item)


@dataclass(frozen=True)
class Graph:
    precision: Precision
    symbols: tuple[Symbol, ...]
    values: tuple[Value, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    updates: tuple[tuple[Value, Value], ...] = ()
    storage: StorageKind = "buffer"
    conditions: tuple[Condition, ...] = ()
    may_be_zero: tuple[Symbol, ...] = ()
    named_sizes: tuple[Mapping[Symbol, int], ...] = ()

    @property
    def given_symbols(self) -> frozenset[Symbol]:
        """Those that follow from the inputs' shapes. The others depend on data."""
        return symbols_in(*(size for value in self.inputs for size in (*value.shape, value.equals or 0)))

    @property
    def shaping_symbols(self) -> list[Symbol]:
        """The given ones that are in a tensor's shape, as opposed to mere positions."""
        shaping = self.given_symbols & symbols_in(*(size for value in self.values for size in value.shape))
        return [symbol for symbol in self.symbols if symbol in shaping]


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
            "is_single": node.is_single,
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
            "storage": graph.storage,
            "conditions": encode_conditions(graph.conditions, graph.symbols),
            "may_be_zero": list(map(graph.symbols.index, graph.may_be_zero)),
            "named_sizes": [
                {"symbols": list(map(graph.symbols.index, sizes)), "values": list(sizes.values())}
                for sizes in graph.named_sizes
            ],
        }
    )


def decode_graph(data: bytes | memoryview) -> Graph:
    root = schema("graph").decode(memoryview(data), GRAPH_VERSION)
    if len(root["nodes"]) > MAX_NODES:
        raise FormatError(f"the graph has {len(root['nodes']):,} nodes, and the limit is {MAX_NODES:,}")
    symbols = postfix.decode_symbols(root["symbols"])

    def value(record: Record) -> Value:
        weight = WeightData(record["data_key"], record["data_dtype"], record["exceeds_half"])
        shape, equals = (postfix.decode_sizes(record[field], symbols) for field in ("shape", "equals"))
        if len(shape) > MAX_RANK:
            raise FormatError(f"a tensor has rank {len(shape)}, and the limit is {MAX_RANK}")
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
        results = tuple(values[number] for number in record["results"])
        return Node(record["op"], arguments, results, record["module_path"], record["is_single"])

    try:
        graph = Graph(
            root["precision"],
            symbols,
            values,
            tuple(map(node, root["nodes"])),
            tuple(values[i] for i in root["inputs"]),
            tuple(values[i] for i in root["outputs"]),
            tuple((values[update["state"]], values[update["value"]]) for update in root["updates"]),
            root["storage"] or "buffer",
            decode_conditions(root["conditions"], symbols),
            tuple(symbols[i] for i in root["may_be_zero"]),
            tuple(
                {symbols[number]: value for number, value in zip(item["symbols"], item["values"], strict=True)}
                for item in root["named_sizes"]
            ),
        )
        if not _is_consistent(graph):
            raise ValueError
    except (IndexError, ValueError) as error:
        raise damaged("its graph is inconsistent") from error
    return graph


def _is_consistent(graph: Graph) -> bool:
    defined = {*graph.inputs, *(value for value in graph.values if value.data or value.equals is not None)}
    for node in graph.nodes:
        if not node.results or not defined.issuperset(node.operands):
            return False
        defined.update(node.results)
    return (
        graph.precision in get_args(Precision)
        and graph.storage in get_args(StorageKind)
        and defined.issuperset((*graph.outputs, *(value for update in graph.updates for value in update)))
        and all(symbol.low <= size <= symbol.high for sizes in graph.named_sizes for symbol, size in sizes.items())
        and all(symbol.low <= symbol.high for symbol in graph.symbols)
        and all(value.dtype in NUMPY_DTYPES and (not value.data or value.data.dtype in BITS) for value in graph.values)
        and all(size >= 0 for value in graph.values for size in value.shape if isinstance(size, int))
    )
