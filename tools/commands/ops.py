"""`ops`."""

from typing import Annotated

import typer

from vkdelegate.runtime.options import Options
from vkdelegate.runtime.vulkan.device import open_device
from vkdelegate.serialization.errors import InputError
from vkdelegate.tools import console
from vkdelegate.tools.commands import common


def ops(
    pattern: Annotated[str, typer.Argument(help="Part of a case's name; * matches anything.")] = "",
    plugins: common.Plugins = None,
    quick: common.Quick = False,
    device: common.Device = None,
    profile: common.Profile = None,
    compiler: common.Compiler = None,
    storage: common.Storage = None,
    as_json: common.Json = False,
) -> None:
    """Test and time operators against PyTorch, in each precision and storage. It exits with 1 on a failure."""
    options, name = Options(device, profile, compiler, storage), open_device(device).adapter.name
    with common.needing_torch("testing operators"), console.progress() as progress:
        from vkdelegate.tools.exporting import import_files
        from vkdelegate.tools.operator_lab import Row, all_cases, run_case

        rows, names = list[Row](), set[str]()
        for case in all_cases(import_files(plugins or ()), quick):
            names.add(case[0])
            if common.matches(pattern, case[0]):
                progress(f"Testing {case[0]}", 0, 0)
                rows += run_case(case, options, 0.01 if quick else 0.25)
    if not rows:
        raise InputError(f"no case matches '{pattern}'. There are: {', '.join(sorted(names))}")
    failed = [row for row in rows if not row.passed]
    if as_json:
        console.print_json({"device": name, "cases": list(map(vars, rows))})
    else:
        console.print_table(
            ("Name", "Shape", "Precision", "Storage", "us", "GFLOP/s", "GB/s", "Result"),
            (
                (
                    r.name,
                    r.shape,
                    r.precision,
                    r.storage,
                    r.microseconds,
                    r.gflops,
                    r.gigabytes_per_second,
                    "PASSED" if r.passed else "FAILED",
                )
                for r in rows
            ),
        )
        console.say(
            *(f"{row.name}, {row.precision}, {row.storage}: {row.problem}" for row in failed),
            f"{len(rows) - len(failed)} of {len(rows)} passed on {name}",
        )
    raise typer.Exit(int(bool(failed)))
