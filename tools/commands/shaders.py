"""`shaders`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.files import atomic_write
from vkdelegate.shaders.discovery import find_toolchain, warn_of_loss
from vkdelegate.shaders.variants import Variant
from vkdelegate.tools import console
from vkdelegate.tools.commands import common


def shaders(
    pattern: Annotated[str, typer.Argument(help="Part of a variant's name; * matches anything.")] = "",
    prints: Annotated[bool, typer.Option("--print", help="Print each variant's GLSL.")] = False,
    compiles: Annotated[bool, typer.Option("--compile", help="Compile each variant.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Compile into this folder.")] = None,
    compiler: common.Compiler = None,
    as_json: common.Json = False,
) -> None:
    """List, print or compile the declared variants. This needs no GPU."""
    from vkdelegate.tools.catalogue import ROOMY, all_variants, example_source

    variants = [variant for variant in all_variants() if common.matches(pattern, str(variant))]
    if not variants:
        raise InputError(f"no variant matches '{pattern}'. Run `vkdelegate shaders` to list them")
    rows: dict[Any, dict[str, Any]] = {v: {"name": str(v), "needs": sorted(v.features)} for v in variants}
    for variant in variants if prints else ():
        rows[variant]["source"] = example_source(variant)
    if compiles or output:
        toolchain = find_toolchain(ROOMY, compiler)
        warn_of_loss(toolchain, ROOMY)
        target = toolchain.restrict(ROOMY)
        possible = [variant for variant in variants if variant.features <= set(target.features)]
        with console.progress() as progress:
            binaries = toolchain.compile([example_source(variant, target) for variant in possible], progress)
        for variant, binary in zip(possible, binaries):
            rows[variant]["spirv_bytes"] = len(binary)
            if output:
                _save(output / f"{_file_name(variant)}.spv", binary)
    if as_json:
        console.print_json({"variants": list(rows.values())})
    elif prints:
        console.say(*(row["source"].replace("\n", f"\n// {row['name']}\n", 1) for row in rows.values()))
    else:
        count = 3 if compiles or output else 2
        cells = (
            (row["name"], " ".join(row["needs"]), row.get("spirv_bytes", "compiler too old")) for row in rows.values()
        )
        console.print_table(("Variant", "Needs", "Bytes of SPIR-V")[:count], (row[:count] for row in cells))


def _file_name(variant: Variant) -> str:
    """Two variants of the register matmul differ only in which flag they set."""
    parts = (name if name == "half" else value for name, value in variant.choices)
    return "-".join(map(str, (variant.template, *parts)))


def _save(path: Path, binary: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(binary)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
