"""`verify`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from vkdelegate.runtime.execution.arguments import as_array
from vkdelegate.runtime.options import Options
from vkdelegate.serialization.errors import InputError
from vkdelegate.tools import console
from vkdelegate.tools.arrays import read_inputs
from vkdelegate.tools.commands import common

_TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "fp16-fast": 2e-2}


def verify(
    program: Annotated[Path, typer.Argument(help="A torch.export .pt2 file. Its example inputs are the default.")],
    inputs: common.Inputs = None,
    precision: common.Precision = "fp32",
    keep_fp32: common.KeepFp32 = None,
    tolerance: Annotated[float | None, typer.Option(min=0, help="Relative; 1e-3 in fp32 and otherwise 2e-2.")] = None,
    plugins: common.Plugins = None,
    device: common.Device = None,
    profile: common.Profile = None,
    compiler: common.Compiler = None,
    storage: common.Storage = None,
    as_json: common.Json = False,
) -> None:
    """Run a program in PyTorch and on Vulkan, and name the first node where they part or a NaN appears."""
    tolerance = _TOLERANCES[precision] if tolerance is None else tolerance
    with common.needing_torch("verifying"), console.progress() as progress:
        progress("Reading the program", 0, 0)
        from torch.utils._pytree import tree_leaves

        from vkdelegate.backend.settings import make_settings
        from vkdelegate.tools import verification
        from vkdelegate.tools.exporting import import_files, load_pt2
        from vkdelegate.tools.tensors import to_tensor

        import_files(plugins or ())
        exported = load_pt2(program)
        if inputs:
            expected = verification.user_inputs(exported)
            given = [to_tensor(as_array(x, wanted)) for x, wanted in zip(read_inputs(inputs, expected), expected)]
        elif exported.example_inputs is None:
            raise InputError(f"{program} has no example inputs. Give input files")
        else:
            given = tree_leaves(exported.example_inputs)
        settings = make_settings(precision, storage or "buffer", None, compiler, keep_fp32 or ())
        options = Options(device, profile, compiler, progress=progress)
        verdict = verification.verify(exported, given, settings, options, tolerance)
    found, worst = verdict.finding, max(verdict.errors, default=0)
    passed = found is None and worst <= tolerance
    if as_json:
        errors = [error if math.isfinite(error) else None for error in verdict.errors]
        console.print_json({**vars(verdict), "passed": passed, "errors": errors, "finding": found and vars(found)})
    else:
        console.print_table(("Output", "Relative error"), enumerate(verdict.errors))
        console.say(f"{'PASSED' if passed else 'FAILED'} on {verdict.device}, at a tolerance of {tolerance:g}")
        if verdict.on_cpu:
            console.say(f"These stay on the CPU, and got PyTorch's results: {', '.join(verdict.on_cpu)}")
        if found:
            place = f" in module '{found.module}'" if found.module else ""
            console.say(f"First at {found.node} ({found.operator}){place}: {found.problem}. {found.advice}")
    raise typer.Exit(int(not passed))
