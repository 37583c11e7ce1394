"""`profile`."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from vkdelegate.runtime.options import Options
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.files import atomic_write
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.shaders.discovery import NoCompilerError
from vkdelegate.tools import console
from vkdelegate.tools.arrays import input_paths, made_up_inputs, read_inputs
from vkdelegate.tools.commands import common
from vkdelegate.tools.summary import MethodSummary

_MOVES = ("view", "permute", "squeeze", "expand", "clone", "alias", "full.", "_to_copy", "prepack")


def _brief(operators: list[str]) -> str:
    telling = [op for op in operators if not any(word in op for word in _MOVES)] or operators
    return " ".join(dict.fromkeys(op.split(".")[1] for op in telling))


def profile(
    model: common.Model,
    inputs: common.Inputs = None,
    trace: Annotated[Path | None, typer.Option(help="Write a JSON trace for Perfetto.")] = None,
    method: common.MethodName = "forward",
    quick: common.Quick = False,
    data: common.Data = None,
    device: common.Device = None,
    profile: common.Profile = None,
    compiler: common.Compiler = None,
    storage: common.Storage = None,
    as_json: common.Json = False,
) -> None:
    """Show each dispatch's modules, operators, kernel, GPU time and share of the roofline."""
    from vkdelegate.tools.probes.roofline import roofline_of
    from vkdelegate.tools.profiling import as_trace, profile_run

    file, options = ProgramFile(model, data), Options(device, profile, compiler, storage)
    common.check_output(trace, model, *file.external_paths, *input_paths(inputs or []))
    expected = MethodSummary(file, method).inputs
    arrays = read_inputs(inputs, expected) if inputs else made_up_inputs(expected)
    with common.load_with_progress(file, options) as program:
        try:
            roofline = roofline_of(options, quick)
        except NoCompilerError as error:
            roofline = None
            logging.getLogger("vkdelegate").warning("The roofline cannot be measured: %s", error)
        rows, seconds = profile_run(program, arrays, method, roofline, 0.05 if quick else 1)
    if trace:
        try:
            with atomic_write(trace) as target:
                target.write(json.dumps(as_trace(rows, program.device_name)).encode())
        except OSError as error:
            raise InputError(f"cannot write {trace}: {error.strerror}") from error
    if as_json:
        summary = {
            "device": program.device_name,
            "microseconds": seconds * 1e6,
            "roofline": roofline and vars(roofline),
        }
        console.print_json({**summary, "dispatches": list(map(vars, rows))})
        return
    alone = sum(row.microseconds for row in rows)
    console.print_table(
        ("#", "us", "% of run", "% of roofline", "Modules", "Operators", "Kernel"),
        (
            (
                number,
                row.microseconds,
                100 * row.microseconds / max(alone, 1e-9),
                row.roofline_share and 100 * row.roofline_share,
                " ".join(m for m in row.modules if not any(other.startswith(f"{m}.") for other in row.modules)),
                _brief(row.operators),
                row.kernel,
            )
            for number, row in enumerate(rows)
        ),
    )
    console.say(
        f"{len(rows)} dispatches on {program.device_name}: {alone:,.0f} us one by one, {seconds * 1e6:,.0f} us in a run"
    )
