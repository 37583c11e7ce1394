import contextlib
import itertools
import struct
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower

from fuzz import fuzz
from support import Function, assert_matches, to_numpy
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.runtime import FormatError, VkDelegateError, load
from vkdelegate.serialization import graph as graphs
from vkdelegate.serialization.files import with_checksum
from vkdelegate.serialization.graph import BACKEND_ID, Graph, Node, Value, decode_graph, encode_graph
from vkdelegate.serialization.payload import PAYLOAD_VERSION, Payload
from vkdelegate.serialization.plan import decode_plans, encode_plans
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.tables import schema

DATA = Path(__file__).with_name("graph_v1.pte").read_bytes()
PAYLOAD = ProgramFile(DATA).methods["forward"].calls[0].payload


@pytest.mark.tooling
def test_a_sample_of_mutations():
    assert "FormatError" in fuzz(100, seed=1)


@pytest.mark.parametrize(
    "part,cause",
    [
        (bytes(PAYLOAD), "checksum of its graph and plans"),
        (bytes.fromhex("003c004000420044"), "checksum of weight"),
        (b"forward", "checksum of its program"),
    ],
    ids=["graph", "weight", "program"],
)
def test_one_changed_bit_is_refused_with_the_cause(part, cause):
    data = bytearray(DATA)
    data[DATA.index(part) + len(part) // 2] ^= 1
    with pytest.raises(FormatError, match=cause):
        load(data)


def test_a_name_that_is_not_text_never_reaches_executorch():
    without_checksum = bytes(ProgramFile(DATA).with_appendix({})[0])
    with pytest.raises(FormatError, match="a name in it is not text"):
        load(without_checksum.replace(BACKEND_ID.encode(), BACKEND_ID.encode()[:-1] + b"\xff"))


def test_a_newer_payload_is_refused():
    with pytest.raises(FormatError, match="Upgrade vkdelegate"):
        Payload(with_checksum(schema("payload").encode({"version": PAYLOAD_VERSION + 1})))


def test_limits_and_references_of_a_graph(monkeypatch):
    def relu(x, y, inputs):
        return encode_graph(Graph("fp32", (), (x, y), (Node("aten.relu.default", {"self": x}, (y,)),), inputs, (y,)))

    x, y, deep = Value("x", "float32", (2,)), Value("y", "float32", (2,)), Value("deep", "float32", (1,) * 33)
    with pytest.raises(FormatError, match="rank 33, and the limit is 32"):
        decode_graph(relu(deep, y, (deep,)))
    with pytest.raises(FormatError, match="graph is inconsistent"):
        decode_graph(relu(x, y, ()))
    monkeypatch.setattr(graphs, "MAX_NODES", 0)
    with pytest.raises(FormatError, match="1 nodes, and the limit is 0"):
        decode_graph(relu(x, y, (x,)))


def test_a_plan_that_reaches_past_its_buffers_is_refused():
    plan = Payload(PAYLOAD).stored_plans()["minimum"][-1]
    assert decode_plans(encode_plans([plan])) == (plan,)
    with pytest.raises(FormatError, match="plan is inconsistent"):
        decode_plans(encode_plans([replace(plan, buffers=tuple(replace(b, size=4) for b in plan.buffers))]))


def test_only_the_known_identifier_is_accepted():
    without_checksum = bytes(ProgramFile(DATA).with_appendix({})[0])
    with pytest.raises(FormatError, match="another format than ET12"):
        load(without_checksum.replace(b"ET12", b"ET13", 1))


def test_no_changed_bit_in_the_wiring_of_a_file_without_a_checksum_gives_another_result():
    def model(x, y):
        return x - y, x * y + 1

    inputs = torch.randn(2, 3), torch.randn(2, 3)
    exported = torch.export.export(Function(model), inputs)
    data = to_edge_transform_and_lower(exported, partitioner=[VulkanPartitioner(targets=None)]).to_executorch().buffer
    method = ProgramFile(data).methods["forward"]
    for slots in (method.inputs, method.outputs, method.calls[0].arguments):
        vector = struct.pack(f"<{1 + len(slots)}i", len(slots), *slots)
        start = data.index(vector)
        for byte, bit in itertools.product(range(start, start + len(vector), 4), range(3)):
            changed = bytearray(data)
            changed[byte] ^= 1 << bit
            with contextlib.suppress(VkDelegateError), load(changed) as program:
                assert_matches(program.run(*map(to_numpy, inputs)), model(*inputs))
