"""Builds bridge.cpp against the installed ExecuTorch, once."""

import ctypes
import importlib.util
import os
import shlex
import subprocess
from importlib import resources
from pathlib import Path

from vkdelegate.serialization.cache import read_cache, write_cache
from vkdelegate.serialization.errors import ToolchainError
from vkdelegate.serialization.files import digest, temporary_folder


def _executorch_library() -> Path:
    spec = importlib.util.find_spec("executorch")
    if spec is None:
        raise ToolchainError("ExecuTorch is not installed. Install vkdelegate with its [export] extra")
    for folder in spec.submodule_search_locations or ():
        if (library := Path(folder, "lib", "libexecutorch.so")).exists():
            return library
    raise ToolchainError("this ExecuTorch has no lib/libexecutorch.so. Install a Linux wheel of version 1.5 or 1.6")


def _compile(source: str, library: Path, output: Path) -> None:
    include = library.parent.parent / "include"
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-DC10_USING_CUSTOM_GENERATED_MACROS"]
    paths = [f"-I{include}", f"-I{include}/executorch/runtime/core/portable_type/c10", f"-L{library.parent}"]
    command = [*compiler, *flags, *paths, "-x", "c++", "-", "-lexecutorch", "-o", str(output)]
    try:
        result = subprocess.run(command, input=source, capture_output=True, text=True)
    except OSError as error:
        raise ToolchainError(
            f"the bridge to ExecuTorch needs a C++ compiler, and '{compiler[0]}' cannot be run. "
            "Install one (Debian and Ubuntu: `sudo apt install g++`), or name one in CXX"
        ) from error
    if result.returncode:
        raise ToolchainError(f"the bridge to ExecuTorch did not compile:\n{result.stderr}")


def load_bridge() -> ctypes.CDLL:
    library = _executorch_library()
    source = (resources.files("vkdelegate.runtime.executorch") / "bridge.cpp").read_text("utf-8")
    status = library.stat()
    key = digest(source, f"{library}:{status.st_size}:{status.st_mtime_ns}")
    with temporary_folder() as folder:
        built = Path(folder, "bridge.so")
        if stored := read_cache("bridge", key):
            built.write_bytes(stored)
        else:
            _compile(source, library, built)
            write_cache("bridge", key, built.read_bytes())
        # This loads libexecutorch.so, and with it the registry of backends that the bridge joins.
        import executorch.runtime  # noqa: F401

        return ctypes.CDLL(str(built))
