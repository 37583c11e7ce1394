"""A compiled graph, as plain data. `schemas/plan.fbs` describes each field."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from vkdelegate.serialization import postfix
from vkdelegate.serialization.symbolic import Dim, Shape, Symbol
from vkdelegate.serialization.tables import Record, schema

PLAN_VERSION = 1


class Role(str, Enum):
    INPUT = "input"
    OUTPUT = "output"
    WEIGHT = "weight"  # filled from the file
    PACKED = "packed"  # filled by the setup dispatches
    STATE = "state"  # filled from the file, and changed by each run
    ARENA = "arena"  # activations
    SIZES = "sizes"  # one int32 for each symbol
    FAULT = "fault"  # one uint32 that a shader sets when an index is out of range


@dataclass(frozen=True)
class Buffer:
    role: Role
    size: int
    key: str = ""
    name: str = ""


@dataclass(frozen=True)
class Parameter:
    """An input or output."""

    name: str
    dtype: str
    shape: Shape
    equals: Dim | None


@dataclass(frozen=True)
class Port(Parameter):
    buffer: int


@dataclass(frozen=True)
class Shader:
    name: str
    spirv: bytes
    bindings: int
    subgroup_size: int


class Range(NamedTuple):
    buffer: int
    offset: int
    size: int


@dataclass(frozen=True)
class Dispatch:
    shader: int
    bindings: tuple[Range, ...]
    groups: Dim
    barrier: bool
    work: int
    label: str


@dataclass(frozen=True)
class Plan:
    features: tuple[str, ...]
    max_groups: int
    symbols: tuple[Symbol, ...]
    buffers: tuple[Buffer, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    shaders: tuple[Shader, ...]
    setup: tuple[Dispatch, ...]
    dispatches: tuple[Dispatch, ...]


def encode_plan(plan: Plan) -> bytes:
    def port(item: Port) -> Record:
        shape = postfix.encode_sizes(item.shape, plan.symbols)
        equals = postfix.encode_sizes([] if item.equals is None else [item.equals], plan.symbols)
        return {**vars(item), "shape": shape, "equals": equals}

    def dispatch(item: Dispatch) -> Record:
        words = [word for binding in item.bindings for word in binding]
        return {**vars(item), "bindings": words, "groups": postfix.encode_sizes([item.groups], plan.symbols)}

    return schema("plan").encode(
        {
            "version": PLAN_VERSION,
            "features": " ".join(plan.features),
            "max_groups": plan.max_groups,
            "symbols": postfix.encode_symbols(plan.symbols),
            "buffers": [{**vars(buffer), "role": buffer.role.value} for buffer in plan.buffers],
            "inputs": list(map(port, plan.inputs)),
            "outputs": list(map(port, plan.outputs)),
            "shaders": list(map(vars, plan.shaders)),
            "setup": list(map(dispatch, plan.setup)),
            "dispatches": list(map(dispatch, plan.dispatches)),
        }
    )


def decode_plan(data: bytes | memoryview) -> Plan:
    root = schema("plan").decode(memoryview(data), PLAN_VERSION)
    symbols = postfix.decode_symbols(root["symbols"])

    def port(record: Record) -> Port:
        shape, equals = (postfix.decode_sizes(record[field], symbols) for field in ("shape", "equals"))
        return Port(record["name"], record["dtype"], shape, next(iter(equals), None), record["buffer"])

    def dispatch(record: Record) -> Dispatch:
        words = record["bindings"]
        record["bindings"] = tuple(map(Range, words[::3], words[1::3], words[2::3]))
        (record["groups"],) = postfix.decode_sizes(record["groups"], symbols)
        return Dispatch(**record)

    return Plan(
        tuple(root["features"].split()),
        root["max_groups"],
        symbols,
        tuple(Buffer(**{**record, "role": Role(record["role"])}) for record in root["buffers"]),
        tuple(map(port, root["inputs"])),
        tuple(map(port, root["outputs"])),
        tuple(Shader(**record) for record in root["shaders"]),
        tuple(map(dispatch, root["setup"])),
        tuple(map(dispatch, root["dispatches"])),
    )
