"""The `vkdelegate` command."""

import os
import sys

import typer

from vkdelegate.serialization.errors import VkDelegateError
from vkdelegate.tools import console
from vkdelegate.tools.commands import doctor, export, generate, ops, probe, profile, run, shaders, tune, verify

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
    generate.generate,
    export.inspect,
    verify.verify,
    run.bench,
    profile.profile,
    tune.tune,
    doctor.doctor,
    probe.probe,
    ops.ops,
    shaders.shaders,
):
    app.command()(_command)


def main() -> None:
    console.show_warnings()
    try:
        app()
    except VkDelegateError as error:
        console.messages.print(f"error: {error}")
        _exit_now(1)
    except SystemExit as stop:
        if stop.code != _INTERRUPTED:
            raise
        console.messages.print("interrupted")
        _exit_now(_INTERRUPTED)


def _exit_now(status: int) -> None:
    """An ordinary exit would wait for work that the device is still doing, or unload the driver beneath it."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
