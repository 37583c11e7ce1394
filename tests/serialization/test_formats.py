import json
import math
import subprocess
from dataclasses import replace
from importlib import resources
from pathlib import Path

import numpy as np
import pytest

from support import ROOT, load_stored
from vkdelegate.runtime import FormatError, InputError, load
from vkdelegate.serialization.graph import GRAPH_VERSION, Graph, Node, Value, decode_graph, encode_graph
from vkdelegate.serialization.profiles import find_target
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.symbolic import Symbol
from vkdelegate.serialization.tables import schema
from vkdelegate.serialization.target import Target
from vkdelegate.serialization.tuning import APPENDIX_ENTRY, decode_tuning

PLAN = {"needs": {"max_bindings": 3}, "buffers": [{"size": 1 << 40}]}


def small_graph():
    size = Symbol("s0", 1, 9)
    x, y = (Value(name, "float32", (size.expr, 2)) for name in "xy")
    arguments = {"self": x, "a": -math.inf, "b": -0.0, "c": (True, 2**40, None, "text", size.expr // 2)}
    return Graph("fp16", (size,), (x, y), (Node("aten.made_up.default", arguments, (y,), "a.b"),), (x,), (y,))


def test_a_graph_survives_a_file():
    assert repr(decode_graph(encode_graph(small_graph()))) == repr(small_graph())


def test_flatc_reads_our_bytes_with_our_schemas(tmp_path):
    (tmp_path / "graph.bin").write_bytes(encode_graph(small_graph()))
    (tmp_path / "plan.bin").write_bytes(schema("plan").encode({"version": 1, "plans": [PLAN]}))
    flatc = resources.files("executorch.data.bin") / "flatc"
    for name in ("graph", "plan"):
        definition = ROOT / f"serialization/schemas/{name}.fbs"
        subprocess.run([flatc, "--json", "--strict-json", definition, "--", f"{name}.bin"], cwd=tmp_path, check=True)
    graph = json.loads((tmp_path / "graph.json").read_text().replace("-inf", "-Infinity"))
    assert graph["version"] == GRAPH_VERSION and graph["nodes"][0]["arguments"][1]["real"] == -math.inf
    assert json.loads((tmp_path / "plan.json").read_text())["plans"] == [PLAN]


def test_a_newer_version_is_refused():
    with pytest.raises(FormatError, match="Upgrade vkdelegate"):
        decode_graph(schema("graph").encode({"version": GRAPH_VERSION + 1}))


BOTH_WAYS = pytest.mark.parametrize("open_program", [load, load_stored], ids=["from its graph", "from its stored plan"])


@BOTH_WAYS
def test_a_file_of_version_1_runs(open_program):
    """Its model adds `x @ [[1, 2], [3, 4]].T` to a buffer that starts at 10, and returns the sum over x's rows."""
    with open_program(Path(__file__).with_name("graph_v1.pte")) as program:
        assert program.run(np.ones((1, 2), np.float32))[0].tolist() == [13, 17]
        assert program.run(np.ones((3, 2), np.float32))[0].tolist() == [22, 38]


@BOTH_WAYS
def test_a_file_of_version_2_runs(open_program):
    """The same model, which also takes no rows, refuses three, has five as typical, and asserts x >= 0."""
    with open_program(Path(__file__).with_name("graph_v2.pte")) as program:
        assert program.run(np.ones((2, 2), np.float32))[0].tolist() == [16, 24]
        for x, message in ((np.ones((3, 2)), "!= 3"), (-np.ones((1, 2)), "x is negative")):
            with pytest.raises(InputError, match=message):
                program.run(x)
        assert program.run(np.ones((0, 2), np.float32))[0].tolist() == [16, 24]
        assert program.run(np.ones((5, 2), np.float32))[0].tolist() == [31, 59]


@BOTH_WAYS
def test_loops_branches_and_names_of_version_2_run(open_program):
    """It doubles x until its magnitudes sum to `limit`. Its running sums are negated unless x sums to more than 0."""
    with open_program(Path(__file__).with_name("control_flow_v2.pte")) as program:
        for x, sums, positive in (([1, -2, 3], [32, -32, 64], [32, 96]), ([-50, -60], [50, 110], [])):
            results = program(limit=np.float32(100), x=np.array(x, np.float32))
            assert {name: array.tolist() for name, array in results.items()} == {"sums": sums, "positive": positive}


def test_a_tuning_of_version_1_opens():
    tuning = decode_tuning(ProgramFile(Path(__file__).with_name("graph_v1.pte")).appendix[APPENDIX_ENTRY])
    assert tuning == {"Made-up GPU": {"Pointwise [2]": "pointwise(width=1)"}}


def test_a_target_of_version_1_opens():
    features = ("storage16", "float16", "subgroups", "cooperative_matrix")
    expected = Target(features, 512, 32768, 1 << 28, 24, 70000, 2048, 32, (16, 16, 16), True)
    expected = replace(expected, compute_units=6, register_tile_threads=64, family="adreno")
    assert find_target(Path(__file__).with_name("target_v1.json")) == expected


def test_a_target_of_version_2_opens():
    expected = Target(("integer_dot",), max_allocation=1 << 31, family="mali", fast_dot="mixed", compute_units=6)
    assert find_target(Path(__file__).with_name("target_v2.json")) == expected
