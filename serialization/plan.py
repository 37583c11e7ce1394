"""A compiled graph, as plain data. `schemas/plan.fbs` describes each field."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from typing import NamedTuple

from vkdelegate.serialization import postfix
from vkdelegate.serialization.conditions import Condition, decode_conditions, encode_conditions
from vkdelegate.serialization.dtypes import ITEMSIZE
from vkdelegate.serialization.errors import damaged
from vkdelegate.serialization.symbolic import Dim, Shape, Symbol, product, upper
from vkdelegate.serialization.tables import Record, schema
from vkdelegate.serialization.target import Target

PLAN_VERSION = 2
BINDING_ALIGNMENT = 256  # the most that a device may ask of a binding's offset
FAULT_BYTES = 8
REPORT_BYTES = 4
MOST_PUSHED = 31  # with the first group's number, the 128 bytes that every device has
INDEX_FAULT = (
    "an index is out of range for an embedding, gather or scatter in the model. "
    "Check the integer inputs, such as token ids, against the model's sizes"
)


class Role(str, Enum):
    INPUT = "input"
    OUTPUT = "output"
    WEIGHT = "weight"  # filled from the file
    PACKED = "packed"  # filled by the setup dispatches
    STATE = "state"  # filled from the file, and changed by each run
    ARENA = "arena"  # activations
    IMAGE = "image"  # activations in a 3-D image
    SIZES = "sizes"  # one int32 for each symbol, for those that are not pushed
    FAULT = "fault"  # says which check failed; see Fault in plan.fbs
    REPORT = "report"  # one int32 that a shader leaves for the host


@dataclass(frozen=True)
class Buffer:
    role: Role
    size: int
    key: str = ""
    name: str = ""
    image: tuple[int, ...] = ()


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
    bindings: str
    subgroup_size: int
    preferred_subgroup_size: int = 0


# Hears of a shader before its plan is whole, on any thread. The number is that plan's `pushed_count`.
ShaderListener = Callable[[int, Shader], object]


class Range(NamedTuple):
    buffer: int
    offset: int
    size: int


class Alternative(NamedTuple):
    guard: Shape
    shader: int
    groups: Dim


@dataclass(frozen=True)
class Dispatch:
    shader: int
    bindings: tuple[Range, ...]
    groups: Dim
    barrier: bool
    work: int
    label: str
    operators: str
    modules: str
    flops: int
    traffic: int
    alternatives: tuple[Alternative, ...] = ()

    @property
    def choices(self) -> tuple[Alternative, ...]:
        return (*self.alternatives, Alternative((), self.shader, self.groups))

    def choice_at(self, size_of: Callable[[Dim], int]) -> Alternative:
        return next(item for item in self.choices if all(size_of(margin) >= 0 for margin in item.guard))


class Loop(NamedTuple):
    first: int
    end: int
    steps: Dim
    flag: int | None = None


class Measure(NamedTuple):
    symbol: Symbol
    buffer: int


@dataclass(frozen=True)
class Case:
    """Which runs a plan is for. It is known before the plan is made."""

    symbols: tuple[Symbol, ...]
    inputs: tuple[Parameter, ...]
    guard: Shape
    is_named: bool


@dataclass(frozen=True)
class Plan:
    needs: Target
    symbols: tuple[Symbol, ...]
    buffers: tuple[Buffer, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    shaders: tuple[Shader, ...]
    setup: tuple[Dispatch, ...]
    dispatches: tuple[Dispatch, ...]
    conditions: tuple[Condition, ...]
    faults: tuple[str, ...]
    changes_state: bool
    guard: Shape
    is_named: bool
    pushed: tuple[Symbol, ...]
    loops: tuple[Loop, ...] = ()
    measures: tuple[Measure, ...] = ()

    @property
    def loop_depth(self) -> int:
        """The most loops that any dispatch is in."""
        return max((sum(x.first <= loop.first < x.end for x in self.loops) for loop in self.loops), default=0)

    @property
    def pushed_count(self) -> int:
        """Of sizes and steps."""
        return len(self.pushed) + self.loop_depth

    @property
    def case(self) -> Case:
        return Case(self.symbols, self.inputs, self.guard, self.is_named)


def _plan_record(plan: Plan) -> Record:
    def sizes(*dims: Dim) -> list[int]:
        return postfix.encode_sizes(dims, plan.symbols)

    def port(item: Port) -> Record:
        return {**vars(item), "shape": sizes(*item.shape), "equals": [] if item.equals is None else sizes(item.equals)}

    def dispatch(item: Dispatch) -> Record:
        words = [word for binding in item.bindings for word in binding]
        alternatives = [
            {"guard": sizes(*other.guard), "shader": other.shader, "groups": sizes(other.groups)}
            for other in item.alternatives
        ]
        return {**vars(item), "bindings": words, "groups": sizes(item.groups), "alternatives": alternatives}

    def loop(item: Loop) -> Record:
        return {**item._asdict(), "steps": sizes(item.steps), "flag": [] if item.flag is None else [item.flag]}

    return {
        "needs": {**vars(plan.needs), "features": " ".join(plan.needs.features)},
        "symbols": postfix.encode_symbols(plan.symbols),
        "buffers": [{**vars(buffer), "role": buffer.role.value} for buffer in plan.buffers],
        "inputs": list(map(port, plan.inputs)),
        "outputs": list(map(port, plan.outputs)),
        "shaders": list(map(vars, plan.shaders)),
        "setup": list(map(dispatch, plan.setup)),
        "dispatches": list(map(dispatch, plan.dispatches)),
        "conditions": encode_conditions(plan.conditions, plan.symbols),
        "faults": [{"message": message} for message in plan.faults],
        "changes_state": plan.changes_state,
        "guard": sizes(*plan.guard),
        "is_named": plan.is_named,
        "pushed": list(map(plan.symbols.index, plan.pushed)),
        "loops": list(map(loop, plan.loops)),
        "measures": [{"symbol": plan.symbols.index(symbol), "buffer": buffer} for symbol, buffer in plan.measures],
    }


def _plan(root: Record) -> Plan:
    symbols = postfix.decode_symbols(root["symbols"])

    @cache  # the layers of a model repeat them
    def sizes(words: tuple[int, ...]) -> Shape:
        return postfix.decode_sizes(words, symbols)

    def port(record: Record) -> Port:
        equals = next(iter(sizes(record["equals"])), None)
        return Port(record["name"], record["dtype"], sizes(record["shape"]), equals, record["buffer"])

    def alternative(record: Record) -> Alternative:
        (groups,) = sizes(record["groups"])
        return Alternative(sizes(record["guard"]), record["shader"], groups)

    def dispatch(record: Record) -> Dispatch:
        words = record["bindings"]
        record["bindings"] = tuple(map(Range, words[::3], words[1::3], words[2::3]))
        (record["groups"],) = sizes(record["groups"])
        record["alternatives"] = tuple(map(alternative, record["alternatives"]))
        return Dispatch(**record)

    def loop(record: Record) -> Loop:
        (steps,) = sizes(record["steps"])
        return Loop(record["first"], record["end"], steps, next(iter(record["flag"]), None))

    return Plan(
        Target(**{**root["needs"], "features": tuple(root["needs"]["features"].split())}),
        symbols,
        tuple(Buffer(**{**record, "role": Role(record["role"])}) for record in root["buffers"]),
        tuple(map(port, root["inputs"])),
        tuple(map(port, root["outputs"])),
        tuple(Shader(**record) for record in root["shaders"]),
        tuple(map(dispatch, root["setup"])),
        tuple(map(dispatch, root["dispatches"])),
        decode_conditions(root["conditions"], symbols),
        tuple(fault["message"] for fault in root["faults"]),
        root["changes_state"],
        sizes(root["guard"]),
        root["is_named"],
        tuple(symbols[index] for index in root["pushed"]),
        tuple(map(loop, root["loops"])),
        tuple(Measure(symbols[record["symbol"]], record["buffer"]) for record in root["measures"]),
    )


def _from_version_1(plan: Plan) -> Plan:
    return replace(plan, faults=(INDEX_FAULT,), changes_state=any(item.role == Role.STATE for item in plan.buffers))


def _are_nested(loops: Sequence[Loop], dispatch_count: int) -> bool:
    position, ends = 0, [dispatch_count]
    for loop in loops:
        while len(ends) > 1 and ends[-1] <= loop.first:
            ends.pop()
        if not position <= loop.first < loop.end <= ends[-1]:
            return False
        position = loop.first
        ends.append(loop.end)
    return True


def _is_consistent(plan: Plan) -> bool:
    dispatches = (*plan.setup, *plan.dispatches)
    ranges = (item for dispatch in dispatches for item in dispatch.bindings)
    ports = (*plan.inputs, *plan.outputs)
    reports = {loop.flag for loop in plan.loops if loop.flag is not None} | {item.buffer for item in plan.measures}
    return (
        _are_nested(plan.loops, len(plan.dispatches))
        and len(plan.pushed) + plan.loop_depth <= MOST_PUSHED
        and all(plan.buffers[n].role == Role.REPORT and plan.buffers[n].size >= REPORT_BYTES for n in reports)
        and all(len(d.bindings) == len(plan.shaders[d.shader].bindings) for d in dispatches)
        and all(
            plan.shaders[x.shader].bindings == plan.shaders[d.shader].bindings for d in dispatches for x in d.choices
        )
        and all(item.size and item.offset + item.size <= plan.buffers[item.buffer].size for item in ranges)
        and all(upper(product(port.shape)) * ITEMSIZE[port.dtype] <= plan.buffers[port.buffer].size for port in ports)
    )


def encode_plans(plans: Sequence[Plan]) -> bytes:
    return schema("plan").encode({"version": PLAN_VERSION, "plans": list(map(_plan_record, plans))})


def decode_plans(data: bytes | memoryview) -> tuple[Plan, ...]:
    try:
        root = schema("plan").decode(memoryview(data), PLAN_VERSION)
        plans = tuple(map(_plan, root["plans"]))
        if not plans or not all(map(_is_consistent, plans)):
            raise ValueError
    except (LookupError, ValueError) as error:
        raise damaged("a plan is inconsistent") from error
    return tuple(map(_from_version_1, plans)) if root["version"] == 1 else plans


def encode_cases(cases: Sequence[Case]) -> bytes:
    """For the cache alone, as plans that have nothing but their headers."""

    def header(case: Case) -> Plan:
        inputs = tuple(Port(item.name, item.dtype, item.shape, item.equals, 0) for item in case.inputs)
        return Plan(Target(), case.symbols, (), inputs, (), (), (), (), (), (), False, case.guard, case.is_named, ())

    return encode_plans(list(map(header, cases)))


def decode_cases(data: bytes) -> list[Case]:
    return [_plan(record).case for record in schema("plan").decode(memoryview(data), PLAN_VERSION)["plans"]]
