"""`tune`."""

import gc
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vkdelegate.runtime.options import Options
from vkdelegate.runtime.plans import remember_winners
from vkdelegate.runtime.session import graph_sources
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.files import atomic_write
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.tuning import APPENDIX_ENTRY, Winners, decode_tuning, encode_tuning
from vkdelegate.tools import console
from vkdelegate.tools.commands import common

if TYPE_CHECKING:
    from vkdelegate.tools.tuning import Tuning


def tune(
    model: common.Model,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the model with the winners; it may be MODEL itself.")
    ] = None,
    quick: common.Quick = False,
    data: common.Data = None,
    device: common.Device = None,
    profile: common.Profile = None,
    compiler: common.Compiler = None,
    as_json: common.Json = False,
) -> None:
    """Time each kernel's candidates on this device, and keep the winners in the cache for later loads."""
    name, results = _tune_file(ProgramFile(model, data), output, Options(device, profile, compiler), quick)
    if output:
        winners = {kernel: best for result in results for kernel, best in result.winners.items()}
        try:
            with atomic_write(output) as target:
                target.writelines(_with_winners(ProgramFile(model, data), name, winners))
                gc.collect()  # ends every mapping of the model, which the output may be about to replace
        except OSError as error:
            raise InputError(f"cannot write {output}: {error.strerror}") from error
    if as_json:
        console.print_json({"device": name, "plans": list(map(asdict, results))})
        return
    for result in results:
        rows = [
            (kernel, next(iter(result.timings[kernel].values())) * 1e6, result.timings[kernel][best] * 1e6, best)
            for kernel, best in result.winners.items()
        ]
        if rows:
            console.print_table(("Kernel", "Default us", "Tuned us", "Winner"), rows)
        console.say(
            *(f"Rejected, for a different result: {variant} in {kernel}" for kernel, variant in result.rejected),
            f"{len(rows)} of {len(result.timings)} kinds of kernel changed. A run takes "
            f"{result.seconds_after * 1e3:.3f} ms on {name}, and took {result.seconds_before * 1e3:.3f}",
        )


def _tune_file(file: ProgramFile, output: Path | None, options: Options, quick: bool) -> tuple[str, list["Tuning"]]:
    """The device's name, and the result for each plan."""
    from vkdelegate.compiler.cases import cases_of
    from vkdelegate.tools.tuning import Tuner
    from vkdelegate.tools.workbench import open_bench

    common.check_output(output, *file.external_paths)
    payloads = {payload.identity: payload for method in file.methods.values() for payload in graph_sources(method)}
    results = []
    with open_bench(file.weight, options) as bench, console.progress() as progress:
        name = bench.session.device.adapter.name
        for payload in payloads.values():
            bench.session.add_constants(payload)
            graph, winners = payload.graph(), dict[str, str]()
            for case in cases_of(replace(graph, may_be_zero=()), bench.target):
                results.append(Tuner(bench, case).tune(3 if quick else None, 0.1 if quick else 0.6, progress))
                winners |= results[-1].winners
            remember_winners(payload, name, winners)
    return name, results


def _with_winners(file: ProgramFile, device: str, winners: Winners) -> list[bytes | memoryview]:
    stored = decode_tuning(file.appendix.get(APPENDIX_ENTRY)) | {device: winners}
    return file.with_appendix(file.appendix | {APPENDIX_ENTRY: encode_tuning(stored)})
