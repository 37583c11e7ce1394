"""The library as apps use it: its tool, its examples, its package and ExecuTorch's runtime."""

import copy
import json
import re
import runpy
import subprocess

import numpy as np
import pytest
import torch
import transformers as hf
from executorch.exir import to_edge_transform_and_lower
from torch import nn

from support import ROOT, Function, assert_matches, exported_bytes
from vkdelegate.backend.decoder import capture_decoder
from vkdelegate.backend.exporter import write_program
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.runtime.vulkan.device import open_device
from vkdelegate.serialization.profiles import target_from_json

pytestmark = pytest.mark.tooling
SAMPLE = ROOT / "tests/serialization/graph_v2.pte"
ONES = np.ones((2, 2), np.float32)


def test_the_library_knows_gpus_by_pythons_tables(native):
    tables = runpy.run_path(str(ROOT / "scripts/native_tables.py"))
    assert tables["PATH"].read_text() == tables["source"](), "run scripts/native_tables.py"
    described, adapter = json.loads(native.start("vkdelegate-run", "--target-json").stdout), open_device().adapter
    assert (described["device"], target_from_json(described)) == (adapter.name, adapter.target)


def test_the_tool_reads_arrays_however_numpy_saved_them(native, tmp_path):
    x = np.array([[1, 2], [3, 5]], np.float32)
    for number, saved in enumerate((x, np.asfortranarray(x), x.astype(">f4"))):
        np.save(tmp_path / "é x.npy", saved)
        folder = tmp_path / f"new/{number}"
        result = native.start("vkdelegate-run", SAMPLE, tmp_path / "é x.npy", "-o", folder, "--repeat=2")
        assert "2 more runs: median" in result.stdout
        assert np.load(folder / "output_0.npy").tolist() == (10 + (x @ [[1, 3], [2, 4]]).sum(0)).tolist()
    assert (
        "forward\n  x: float32[0..9, 2]\n  output_0: float32[2]"
        in native.start("vkdelegate-run", SAMPLE, "--list").stdout
    )


def test_the_tool_names_each_mistake(native):
    (good,) = native.arrays([ONES])
    cut = native.file(good.read_bytes()[:-1])
    for arguments, status, message in (
        ((), 2, "name a .pte"),
        ((SAMPLE, "--fast"), 2, "no option --fast"),
        ((SAMPLE, "--repeat", "many"), 2, "whole number"),
        ((SAMPLE, good, "-o"), 2, "needs a value"),
        ((SAMPLE, cut), 1, "not a whole .npy"),
        ((SAMPLE, good, "--method", "step"), 1, "It has: forward"),
        ((SAMPLE, good, "-o", good), 1, str(good)),
    ):
        result = native.start("vkdelegate-run", *arguments)
        assert result.returncode == status and message in result.stderr


def test_pipelines_are_kept_where_the_caller_says_and_a_damaged_cache_does_no_harm(native, tmp_path):
    steps = ("open", SAMPLE, f"cache={tmp_path}/cache"), ("run", "forward", ONES)
    native.play(*steps)
    kept = {path: path.read_bytes() for path in (tmp_path / "cache").iterdir()}
    for path, contents in kept.items():
        path.write_bytes(contents[::-1])
    for opening in (steps[0], steps[0], ("open", SAMPLE, f"cache={SAMPLE}/not a folder")):
        assert native.play(opening, steps[1])[1][0].tolist() == [16, 24]
    assert kept and {path: path.stat().st_size for path in (tmp_path / "cache").iterdir()} == {
        path: len(contents) for path, contents in kept.items()
    }


def test_programs_in_several_threads(native):
    (path,) = native.arrays([ONES])
    assert native.play(("threads", 3, SAMPLE, path)) == [""]
    assert [np.load(f"{path}{n}0.npy").tolist() for n in range(3)] == [[22, 38]] * 3


def test_weights_in_a_ptd_a_large_output_and_an_output_as_the_next_input(native, tmp_path):
    layer, x = nn.Linear(8, 8), torch.randn(140_000, 8)
    model = Function(lambda x: (model.layer(x), x))
    model.layer = layer
    partitioner = VulkanPartitioner({"external_constants_max_data_bytes": 1 << 20})
    program = to_edge_transform_and_lower(torch.export.export(model, (x,)), partitioner=[partitioner]).to_executorch()
    program.write_tensor_data_to_file(tmp_path)
    (weights,), file = tmp_path.glob("*.ptd"), native.file(program.buffer)
    assert re.match("bad file: .*lacks the data of weight.*--data", native.play(("open", file))[0])
    weights = weights.rename(file.with_suffix(".ptd"))
    for opening, environment in (
        (("open", file), native.faulty(POSE_AS_DISCRETE=1)),
        (("open", file, "from_memory=1", f"data={weights}"), {}),
    ):
        _, first, second = native.play(
            opening, ("run", "forward", x), ("run", "forward", "@0"), environment=environment
        )
        assert_matches(first, model(x))
        assert_matches(second, model(layer(x)))


class Mixed(nn.Module):
    def __init__(self, writes):
        super().__init__()
        torch.manual_seed(0)
        self.convolution, self.writes = nn.Conv2d(3, 4, 1), writes
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        if self.writes:
            self.count.add_(1)
        return self.convolution(x.contiguous(memory_format=torch.channels_last) + self.count).erf().flatten(1) * 2


@pytest.mark.parametrize("options", [{}, {"external_constants_max_data_bytes": 1 << 20}], ids=["whole", "with a .ptd"])
def test_an_executorch_app_runs_a_file_with_a_cpu_operator(options, native, tmp_path):
    """The methods of one module share their state, and two modules do not."""
    x, shapes = torch.randn(2, 3, 4, 5), ({0: torch.export.Dim("batch", max=5)},)
    methods = {
        name: torch.export.export(Mixed(name == "step"), (x,), dynamic_shapes=shapes) for name in ("step", "peek")
    }
    partitioner = VulkanPartitioner(options, operator_blocklist=[torch.ops.aten.erf.default])
    program = to_edge_transform_and_lower(methods, partitioner=[partitioner]).to_executorch()
    program.write_tensor_data_to_file(tmp_path)
    file, weights = native.file(program.buffer), list(tmp_path.glob("*.ptd"))
    refusal = native.play(("open", file, *(f"data={path}" for path in weights)))[0]
    assert re.match("unsupported: .*aten::erf.*vkdelegate::executorch", refusal)

    calls = [("a", "step", 1), ("a", "peek", 1), ("b", "step", 1), ("a", "step", 2), ("b", "peek", 1), ("a", "peek", 2)]
    inputs = [torch.randn(1 + n % 5, 3, 4, 5) for n in range(len(calls))]
    lines = [(*call[:2], native.path("output"), path) for call, path in zip(calls, native.arrays(inputs))]
    result = native.start("executorch_app", file, *weights, lines=lines)
    assert result.stdout.split() == ["0"] * len(calls), result.stderr
    for (_, _, count), line, given in zip(calls, lines, inputs):
        assert_matches(native.results(line[2]), Mixed(False)(given + count))
    assert "python" not in subprocess.check_output(["ldd", native.build / "executorch_app"], text=True).replace(
        "/python3", ""
    )


def test_an_executorch_app_is_told_what_is_wrong(native):
    result = native.start("executorch_app", SAMPLE, lines=[("a", "forward", native.path(), *native.arrays([-ONES]))])
    assert result.stdout.split() != ["0"] and "x is negative" in result.stderr


@pytest.mark.long
def test_the_classifier_example(native):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 6 * 4, 100))
    picture = torch.randint(256, (8, 6, 3), dtype=torch.uint8)
    x = ((picture / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(2, 0, 1)
    file = native.file(exported_bytes(model, x[None].contiguous(), targets=()))
    assert int(native.start("classify", file, native.file(picture.numpy().tobytes())).stdout) == model(x[None]).argmax()


@pytest.mark.long
def test_the_decoder_example(native):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=99, initializer_range=0.3, eos_token_id=None)).eval()
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=8, do_sample=False)[0, 3:].tolist()
    program = capture_decoder(copy.deepcopy(model), 32, 8, "fp32")
    write_program(program, file := native.path("model.pte"), VulkanPartitioner())
    assert list(map(int, native.start("decode", file, 8, 5, 6, 7).stdout.split())) == expected


@pytest.mark.parametrize(
    "joining",
    [
        "find_package(vkdelegate 0.1 REQUIRED)",
        pytest.param(f"add_subdirectory({ROOT}/native vk)", marks=pytest.mark.long),
    ],
    ids=["package", "subdirectory"],
)
def test_a_c_project_builds_with_it(joining, native, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.19)\nproject(app C)\n{joining}\n"
        f"add_executable(app {ROOT}/native/examples/decode.c)\ntarget_link_libraries(app vkdelegate::vkdelegate)\n"
    )
    for arguments in (
        ["--install", native.build, "--prefix", "prefix", "--strip"],
        ["-S", ".", "-B", "app", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix"],
        ["--build", "app"],
    ):
        subprocess.run(["cmake", *arguments], cwd=tmp_path, check=True)
    assert "has 1 input(s), but got 2" in native.start(tmp_path / "app/app", SAMPLE, 1, 1).stderr
    assert native.start(tmp_path / "prefix/bin/vkdelegate-run", SAMPLE, "--list").returncode == 0
    assert next(tmp_path.glob("prefix/lib*/libvkdelegate.so")).stat().st_size < 500_000
