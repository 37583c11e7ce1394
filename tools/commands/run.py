"""`run` and `bench`."""

import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from vkdelegate.runtime.execution.arguments import describe
from vkdelegate.runtime.options import DEFAULT_TIMEOUT, Options
from vkdelegate.serialization.dtypes import NUMPY_DTYPES
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.files import atomic_write
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.tools import console
from vkdelegate.tools.arrays import Array, input_paths, made_up_inputs, read_inputs
from vkdelegate.tools.commands import common
from vkdelegate.tools.summary import MethodSummary


def run(
    model: common.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz file to write.")],
    inputs: common.Inputs = None,
    named: Annotated[bool, typer.Option("--named", help="Save the outputs under the model's names for them.")] = False,
    method: common.MethodName = "forward",
    data: common.Data = None,
    device: common.Device = None,
    profile: common.Profile = None,
    compiler: common.Compiler = None,
    storage: common.Storage = None,
    timeout: common.Timeout = DEFAULT_TIMEOUT,
    as_json: common.Json = False,
) -> None:
    """Run a model once. The outputs are saved as output_0, output_1 and so on, unless --named."""
    file, options = ProgramFile(model, data), Options(device, profile, compiler, storage, timeout)
    common.check_output(output, model, *file.external_paths, *input_paths(inputs or []))
    summary = MethodSummary(file, method)
    arrays = read_inputs(inputs or [], summary.inputs)
    with common.load_with_progress(file, options) as program:
        results = program.run(*arrays, method=method)
    names = [item.name if named else f"output_{number}" for number, item in enumerate(summary.outputs)]
    _write_outputs(output, dict(zip(names, results)))
    described = [{"name": name, "dtype": str(x.dtype), "shape": x.shape} for name, x in zip(names, results)]
    if as_json:
        console.print_json({"device": program.device_name, "file": str(output), "outputs": described})
        return
    console.say(f"Ran on {program.device_name}, and wrote {output}")
    for item, array in zip(described, results):
        console.say(f"  {item['name']}: {describe(str(array.dtype), array.shape)}")


def _write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """`np.savez` would take an output named `file` for its own argument."""
    try:
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():
                if array.dtype == object:  # the model returned None
                    continue
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    # The .npy format has no bfloat16, and float32 holds each of its values exactly.
                    np.save(member, array.astype(np.float32) if array.dtype == NUMPY_DTYPES["bfloat16"] else array)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def bench(
    model: common.Model,
    inputs: common.Inputs = None,
    runs: Annotated[int | None, typer.Option(min=1, help="Timed runs; by default as many as take 2 seconds.")] = None,
    method: common.MethodName = "forward",
    data: common.Data = None,
    device: common.Device = None,
    profile: common.Profile = None,
    compiler: common.Compiler = None,
    storage: common.Storage = None,
    timeout: common.Timeout = DEFAULT_TIMEOUT,
    as_json: common.Json = False,
) -> None:
    """Time a model from host to host. Without input files, inputs are made up at their largest sizes."""
    file, options = ProgramFile(model, data), Options(device, profile, compiler, storage, timeout)
    expected = MethodSummary(file, method).inputs
    arrays = read_inputs(inputs, expected) if inputs else made_up_inputs(expected)
    start = time.perf_counter()
    with common.load_with_progress(file, options) as program:
        load_seconds = time.perf_counter() - start

        def timed_runs(least: int, seconds: float) -> list[float]:
            times: list[float] = []
            deadline = time.perf_counter() + seconds
            while len(times) < least or time.perf_counter() < deadline:
                start = time.perf_counter()
                program.run(*arrays, method=method)
                times.append((time.perf_counter() - start) * 1e3)
            return times

        timed_runs(1, 0.3)  # lets the GPU's clock rise
        times = timed_runs(runs, 0) if runs else timed_runs(3, 2)
    fastest, median, slow = map(float, np.percentile(times, [0, 50, 90]))
    if as_json:
        timings = {"runs": len(times), "median_ms": median, "min_ms": fastest, "p90_ms": slow}
        console.print_json({"device": program.device_name, "load_seconds": load_seconds, **timings})
        return
    console.say(
        f"{program.device_name}: loaded in {load_seconds:.2f} s",
        f"{median:.3f} ms a run (median of {len(times)}; fastest {fastest:.3f}, 90th percentile {slow:.3f})",
    )
