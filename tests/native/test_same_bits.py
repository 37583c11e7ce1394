"""One table of cases drives the native library and the Python runtime, on the same stored plans."""

import runpy
from functools import partial

import numpy as np
import pytest
import torch
import transformers as hf
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

from quantized_models import quantized
from support import ROOT, exported_bytes, load_stored, quick, to_numpy
from vkdelegate.backend.decoder import capture_decoder
from vkdelegate.backend.exporter import write_program
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.runtime import InputError
from vkdelegate.serialization.pte import ProgramFile

pytestmark = pytest.mark.tooling
MODELS = runpy.run_path(str(ROOT / "tests/models/test_architectures.py"))
RESET = ("reset",)
ROWS = {0: Dim("rows", max=9)}


def run(*inputs, method="forward"):
    return ("run", method, *inputs)


def once(model, *inputs, **options):
    return exported_bytes(model, *inputs, **options), [run(*inputs)]


def sample(version, _targets):
    ones = partial(torch.ones, dtype=torch.float32)
    runs = [run(ones(rows, 2)) for rows in (1, 3, 0, 5, 99)]
    data = (ROOT / f"tests/serialization/graph_v{version}.pte").read_bytes()
    return data, [*runs, run(-ones(1, 2)), run(ones(2, 2)), RESET, *runs]


def text_encoder(targets):
    config = hf.BertConfig(**MODELS["TEXT"], max_position_embeddings=600)
    model = MODELS["FirstOutput"](hf.BertModel(config), ["input_ids", "attention_mask"])
    length = {1: Dim("length", max=600)}

    def inputs(count, mask_count=None, token=7):
        return torch.arange(count)[None] % token, torch.ones(1, mask_count or count, dtype=torch.int64)

    data = exported_bytes(model, *inputs(9), dynamic=((length, length),), precision="fp16", targets=targets)
    refused = inputs(601), inputs(5, 6), inputs(200, token=200)
    return data, [run(*x) for x in (inputs(9), inputs(600), *refused, inputs(2), inputs(9))]


def images(targets):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.MaxPool2d(2)
    )
    return once(model, torch.randn(1, 3, 12, 10), storage="texture", targets=targets)


def numbers(targets):
    def model(x, count, unused, fixed, scale):
        rows = x.shape[0]
        results = x * count * fixed, x, torch.ones(2), torch.where(x < 0, 0, x) * 0, x.sum().to(torch.bfloat16)
        return *results, rows // 2 - count, (scale.item() * 2 + 1), scale.item() > 1, -rows % 4

    def inputs(rows, count, fixed=0.5):
        return torch.randn(rows, 2).log(), count, torch.zeros(1), fixed, torch.rand(()) * 2

    data = exported_bytes(model, *inputs(4, 5), dynamic=(ROWS, Dim.DYNAMIC, None, None, None), targets=targets)
    return data, [run(*inputs(*x)) for x in ((4, 5), (7, 11), (7, 11, 0.25))]


def mutated_input(targets):
    def model(x, y):
        return x.add_(y), y * 2

    return once(model, torch.randn(3), torch.randn(3), targets=targets)


def sizes_that_are_multiples(targets):
    def model(x, y):
        return x.sum(0) + y.sum(0)

    half = Dim("half", max=20)
    data = exported_bytes(
        model, torch.ones(6, 2), torch.ones(7, 2), dynamic=({0: 2 * half}, {0: 2 * half + 1}), targets=targets
    )
    return data, [run(torch.randn(a, 2), torch.randn(b, 2)) for a, b in ((4, 5), (40, 41), (5, 6), (4, 7), (42, 43))]


def shared_state(targets):
    class Table(nn.Module):
        def __init__(self, writes):
            super().__init__()
            self.writes = writes
            self.register_buffer("rows", torch.arange(12.0).view(4, 3))

        def forward(self, index):
            if self.writes:
                self.rows[index] = self.rows[index] * 2
            return self.rows[index] + 1

    at = torch.tensor
    methods = {name: torch.export.export(Table(name == "step"), (at([1]),)) for name in ("step", "peek")}
    lowered = to_edge_transform_and_lower(methods, partitioner=[VulkanPartitioner(targets=targets)])
    steps = [run(at([index]), method=name) for index in (1, 9, 1) for name in methods]
    return lowered.to_executorch().buffer, [*steps, RESET, *steps]


def loops_and_branches(targets):
    def halvings(x):
        return while_loop(lambda n, x: x.abs().max() > 1, lambda n, x: (n + 1, x / 2), (torch.tensor(0), x))[0]

    def grow(count, y):
        return count + 1 + halvings(y * 1), y * 3

    def step(total, row):
        counts = while_loop(lambda count, y: y.abs().sum() < 50, grow, (torch.tensor(0), row * 1))[0]
        return total + counts, torch.cond(row[0] > 0, lambda: row.cumsum(0), lambda: row * 2)

    def model(x):
        return scan(step, torch.tensor(0), x)

    data = exported_bytes(model, torch.randn(3, 2), dynamic=({0: Dim("rows", min=1, max=9)},), targets=targets)
    return data, [run(torch.randn(rows, 2)) for rows in (3, 1, 9, 3)]


def a_size_from_data(targets):
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x[:2].clone(), lambda x: torch.cat([x, x]), (x,)).cumsum(0)

    x = torch.rand(3, 9000)
    return exported_bytes(model, x, targets=targets), [run(x), run(-x), run(x)]


def complex_spectra(targets):
    def model(spectrum):
        return torch.fft.ifft(spectrum) * 2

    return once(model, torch.randn(2, 12, dtype=torch.complex64), targets=targets)


def selection_and_recurrence(targets):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.GRU(3, 4)

        def forward(self, x):
            states = self.layer(x)[0]
            return states[x[:, 0] > 0]

    data = exported_bytes(Model(), torch.randn(5, 3), dynamic=({0: Dim("rows", min=1, max=9)},), targets=targets)
    return data, [run(x) for x in (torch.randn(9, 3), -torch.ones(4, 3), torch.ones(1, 3))]


def decoder(targets):
    config = hf.LlamaConfig(**MODELS["DECODER"])
    program = capture_decoder(hf.LlamaForCausalLM(config).eval(), 64, 32, "fp16")
    write_program(
        program, path := targets[0].with_name("decoder.pte"), VulkanPartitioner(precision="fp16", targets=targets)
    )
    spans = (0, 20), (20, 1), (21, 1), (22, 3), (25, 9), (63, 2)
    steps = [run(torch.randint(100, (1, count)), torch.tensor([start])) for start, count in spans]
    return path.read_bytes(), [*steps, RESET, *steps[1:3]]


def four_bit_weights(targets):
    return once(
        quantized(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 24)), "8da4w"), torch.randn(3, 64), targets=targets
    )


def architecture(name, targets):
    head, options, make_inputs = MODELS["ARCHITECTURES"][name]
    config, inputs = getattr(hf, f"{name}Config")(**options), make_inputs()
    config.use_cache = False
    return once(
        MODELS["FirstOutput"](getattr(hf, name + head)(config), list(inputs)), *inputs.values(), targets=targets
    )


QUICK = {
    "version 1": partial(sample, 1),
    "version 2": partial(sample, 2),
    **{case.__name__: case for case in (images, numbers, shared_state, loops_and_branches, a_size_from_data)},
}
CASES = {
    **QUICK,
    **{case.__name__: case for case in (mutated_input, sizes_that_are_multiples, complex_spectra)},
    **{case.__name__: case for case in (selection_and_recurrence, text_encoder, decoder, four_bit_weights)},
    **{name: partial(architecture, name) for name in MODELS["ARCHITECTURES"]},
}


def in_python(data, steps):
    """As `Native.play` gives them, but that a refusal is just its status."""
    with load_stored(data) as program:
        for command, *rest in steps:
            if command == "reset":
                yield program.reset()
                continue
            method, inputs = ProgramFile(data).methods[rest[0]], [np.array(to_numpy(x)) for x in rest[1:]]
            try:
                outputs = program.run(*inputs, method=method.name)
                yield outputs + [x for x, slot in zip(inputs, method.inputs) if slot in dict(method.writes)]
            except InputError:
                yield "bad argument"


def bits(result):
    if isinstance(result, str):
        return result.partition(":")[0]
    arrays = (x.astype(np.float32) if x.dtype.name == "bfloat16" else x for x in result)
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays]


@pytest.mark.parametrize("name", quick(CASES, *QUICK))
def test_both_executors_give_the_same_bits(name, native, tmp_path):
    """Also with staged transfers and sliced dispatches, as on a discrete GPU."""
    (board := tmp_path / "board.json").write_text(native.start("vkdelegate-run", "--target-json").stdout)
    data, steps = CASES[name]([board])
    expected = list(in_python(data, steps))
    assert any(isinstance(result, list) for result in expected)
    for environment in ({}, native.faulty(POSE_AS_DISCRETE=1)):
        plan, *results = native.play(("open", native.file(data)), *steps, environment=environment)
        assert plan == ("minimum" if name.startswith("version") else "board")
        for number, (result, wanted) in enumerate(zip(results, expected)):
            assert result == plan if wanted is None else bits(result) == bits(wanted), f"step {number}: {result}"
