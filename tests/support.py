"""Helpers that run a PyTorch function on Vulkan and compare it with eager."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

from vkdelegate.backend import export
from vkdelegate.backend.direct import decompose, direct_graph
from vkdelegate.backend.exporter import capture
from vkdelegate.backend.settings import Settings
from vkdelegate.compiler.cases import cases_of
from vkdelegate.compiler.kernels.selection import best_guess
from vkdelegate.compiler.planner import Planner, compile_plans
from vkdelegate.runtime import load
from vkdelegate.runtime.execution.partition import Partition, ReadyPlans, fits
from vkdelegate.runtime.execution.weights import Weights
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.vulkan.device import Scope, open_device
from vkdelegate.serialization.plan import decode_plans, encode_plans
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.discovery import find_toolchain
from vkdelegate.tools.cli import app
from vkdelegate.tools.tensors import to_array as to_numpy

ROOT = Path(__file__).parent.parent
VKDELEGATE = sys.executable, "-c", "from vkdelegate.tools.cli import main; main()"
# Relative L2 error. Half has 11 bits, so one rounding costs up to 5e-4.
TOLERANCE = {"fp32": 1e-5, "fp16": 2e-3, "fp16-fast": 2e-3}
# One element may be off by this many tolerances, as a share of the largest expected value.
WORST_ELEMENT = 2


def as_limit(number):
    """A tensor as the limit of a slice. torch 2.11 traces only its `item()`."""
    return number.item() if torch.__version__ < "2.12" else number


def quick(cases, *chosen):
    """Parameters of which only the chosen run in every commit. Lavapipe takes seconds to compile some shaders."""
    return [pytest.param(case, marks=[] if case in chosen else pytest.mark.long) for case in cases]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def relative_error(result, expected):
    result, expected = (to_numpy(x).astype(np.complex128) for x in (result, expected))
    return np.linalg.norm(result - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_matches(results, expected, tolerance=TOLERANCE["fp32"]):
    """Dtypes, shapes, integers, NaNs and infinities are equal; finite floats are near, together and each alone."""
    expected = [to_numpy(value) for value in tree_leaves(expected)]
    assert len(results) == len(expected)
    for number, (result, wanted) in enumerate(zip(results, expected)):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), f"output {number}"
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(result, wanted, f"output {number}")
            continue
        wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
        result, wanted = result.astype(wide), wanted.astype(wide)
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(result[~finite], wanted[~finite], f"output {number}")
        result, wanted = result[finite], wanted[finite]
        assert relative_error(result, wanted) <= tolerance, f"output {number}"
        worst, largest = np.abs(result - wanted).max(initial=0), np.abs(wanted).max(initial=0)
        assert worst <= WORST_ELEMENT * tolerance * largest, f"one element of output {number}"


def as_module(model):
    if isinstance(model, torch.fx.GraphModule):
        return model  # exported already, and refuses eval()
    return model.eval() if isinstance(model, torch.nn.Module) else Function(model)


def eager(model, inputs):
    """By themselves, torch's branches and loops would compile their bodies."""
    with torch.compiler.set_stance("force_eager"):
        return model(*inputs)


def _shapes_for(model, dynamic):
    return (tuple(dynamic),) if dynamic and isinstance(model, Function) else dynamic


def exported_bytes(model, *inputs, dynamic=None, targets=None, **options):
    model = as_module(model)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pte")
        export(model, inputs, path, dynamic_shapes=_shapes_for(model, dynamic), targets=targets, **options)
        return path.read_bytes()


def check_export(model, *inputs, precision="fp32", dynamic=None, also=()):
    """The whole public path, on `inputs` and on each tuple in `also`: compiled at load, and from the stored plan."""
    data = exported_bytes(model, *inputs, precision=precision, dynamic=dynamic, targets=())
    for open_program in (load, load_stored):
        with open_program(data) as program:
            for arguments in (inputs, *also):
                assert_matches(program.run(*map(to_numpy, arguments)), eager(model, arguments), TOLERANCE[precision])


@contextmanager
def no_compiler():
    """Inside, only stored plans can run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "")
        patch.setenv("VKDELEGATE_CACHE", os.devnull)
        for name in ("VULKAN_SDK", "ANDROID_NDK", "ANDROID_NDK_HOME", "ANDROID_NDK_ROOT", "VKDELEGATE_COMPILER"):
            patch.delenv(name, raising=False)
        yield


def load_stored(source, **options):
    with no_compiler():
        return load(source, **options)


def device_target():
    target = Options().restrict(open_device().adapter.target)
    return find_toolchain(target).restrict(target)


def minimum_target():
    return replace(Target(), compute_units=device_target().compute_units)


def run_direct(direct, runs, target, choose=best_guess):
    with Scope(open_device()) as scope:
        weights = Weights(scope, direct.weights.__getitem__)
        plans = decode_plans(encode_plans(compile_plans(direct.graph, target, find_toolchain(target), choose=choose)))
        partition = Partition(ReadyPlans(plans), weights, target, Options())
        return [list(map(np.array, partition.run(list(map(to_numpy, inputs))))) for inputs in runs]


class Traced:
    """A model as a graph, made without ExecuTorch's slower passes, to compile in many ways."""

    def __init__(self, model, *inputs, dynamic=None, **settings):
        self.model, self.inputs, self.precision = as_module(model), inputs, settings.get("precision", "fp32")
        program = capture(self.model, inputs, None, _shapes_for(self.model, dynamic))
        direct = direct_graph(decompose(program), Settings(**settings))
        self.graph, self.weights, self._direct = direct.graph, direct.weights, direct

    def planner(self, target=None):
        """Of the plan that serves the example."""
        target, arrays = target or device_target(), list(map(to_numpy, self.inputs))
        return Planner(next(case for case in cases_of(self.graph, target) if fits(case.header, arrays)), target)

    def plan(self, target=None, choose=best_guess):
        planner = self.planner(target)
        return planner.plan(find_toolchain(planner.target), choose=choose)

    def kernels(self, target=None):
        plan = self.plan(target)
        return [plan.shaders[dispatch.shader].name.partition("(")[0] for dispatch in plan.dispatches]

    def run(self, *runs, target=None, choose=best_guess):
        return run_direct(self._direct, runs or [self.inputs], target or device_target(), choose)

    def check(self, *also, target=None, choose=best_guess, tolerance=None):
        runs = (self.inputs, *also)
        for inputs, results in zip(runs, self.run(*runs, target=target, choose=choose)):
            assert_matches(results, eager(self.model, inputs), tolerance or TOLERANCE[self.precision])


def check_templates(model, *inputs, precision="fp32", dynamic=None, also=()):
    """With the best variant of each template that competes for a kernel, since the sizes decide which one wins."""
    traced, offered = Traced(model, *inputs, precision=precision, dynamic=dynamic), {}

    def best_of(template):
        def choose(job, ranked):
            offered.update({variant.template: None for variant in ranked if variant.template != ranked[0].template})
            return next((variant for variant in ranked if variant.template == template), ranked[0])

        return choose

    traced.check(*also, choose=best_of(None))
    for template in [name for name in offered if name.startswith(("mat", "attention"))]:
        traced.check(*also, choose=best_of(template))


def check(model, *inputs, precision="fp32", dynamic=None, also=(), target=None, tolerance=None):
    Traced(model, *inputs, precision=precision, dynamic=dynamic).check(*also, target=target, tolerance=tolerance)


def command(*arguments, **options):
    """Run `vkdelegate` in a process of its own."""
    result = subprocess.run([*VKDELEGATE, *map(str, arguments)], capture_output=True, text=True, **options)
    assert "Traceback" not in result.stderr and "VUID" not in result.stderr and "SYNC-" not in result.stderr, (
        result.stderr
    )
    return result


def first_on_path(folder):
    """An environment in which Python finds the modules of `folder` before all others."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))}


def invoke(*arguments, status=0):
    """Run a command in this process, which has torch imported already, and give what it printed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def report(*arguments, status=0):
    return json.loads(invoke(*arguments, "--json", status=status))
