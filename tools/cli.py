"""The `vkdelegate` command."""

import io
import os
import sys
from typing import Annotated

import typer

from vkdelegate.serialization.errors import VkDelegateError
from vkdelegate.tools import console
from vkdelegate.tools.commands import (
    audit,
    doctor,
    export,
    generate,
    ops,
    pack,
    predict,
    probe,
    profile,
    run,
    shaders,
    tune,
    verify,
)

_INTERRUPTED = 130

app = typer.Typer(
    help="Export PyTorch models for Vulkan, and run them without torch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (
    export.export,
    run.run,
    predict.predict,
    generate.generate,
    generate.chat,
    export.inspect,
    verify.verify,
    run.bench,
    profile.profile,
    tune.tune,
    pack.pack,
    doctor.doctor,
    audit.audit,
    probe.probe,
    ops.ops,
    shaders.shaders,
):
    app.command()(_command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        import importlib.metadata  # slow, and no command needs it

        console.say(f"vkdelegate {importlib.metadata.version('vkdelegate')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    console.show_warnings()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except VkDelegateError as error:
        _fail(str(error))
    except OSError as error:  # such as a full disk, or no folder for torch's temporary files
        _fail(f"{error.strerror or error}: {error.filename}" if error.filename else str(error.strerror or error))
    except MemoryError:
        _fail("the host has run out of memory. Close other programs, or use smaller shapes")
    except SystemExit as stop:
        if stop.code != _INTERRUPTED:
            raise
        console.messages.print("interrupted")
        _exit_now(_INTERRUPTED)


def _fail(message: str) -> None:
    console.tell(f"error: {message}")
    _exit_now(1)


def _exit_now(status: int) -> None:
    """An ordinary exit would wait for work that the device is still doing, or unload the driver beneath it."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
