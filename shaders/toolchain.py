"""Compiles GLSL to SPIR-V with whichever compiler is installed, in parallel and through the disk cache."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from vkdelegate.serialization.errors import ToolchainError
from vkdelegate.serialization.files import digest, read_cache, write_cache
from vkdelegate.serialization.target import Target

Progress = Callable[[str, int, int], None]  # what is being done, how much is finished, and out of how much

_COMPILERS = ("glslc", "glslangValidator", "glslang")
_BATCH = 8
_NEWER_EXTENSIONS = {"cooperative_matrix": "GL_KHR_cooperative_matrix", "special_floats": "GL_EXT_spirv_intrinsics"}
_PROBE = "#version 450\n#extension {} : require\nvoid main() {{}}\n"


@dataclass(frozen=True)
class Toolchain:
    path: str

    @property
    def identity(self) -> str:
        """Changes when the compiler does, and costs no process."""
        status = os.stat(self.path)
        return f"{os.path.realpath(self.path)}:{status.st_size}:{status.st_mtime_ns}"

    @property
    def _is_glslc(self) -> bool:
        return Path(self.path).stem == "glslc"

    def restrict(self, target: Target) -> Target:
        """`target` without the features that this compiler is too old for."""
        features = [
            name
            for name in target.features
            if name not in _NEWER_EXTENSIONS or self._accepts(_PROBE.format(_NEWER_EXTENSIONS[name]))
        ]
        return replace(target, features=tuple(features))

    def compile(self, sources: Sequence[str], progress: Progress | None = None) -> list[bytes]:
        identity = self.identity
        binaries = {source: read_cache("spirv", digest(identity, source)) or b"" for source in sources}
        missing = [source for source, binary in binaries.items() if not binary]
        workers = os.cpu_count() or 1
        # Start-up dominates a compile, and only glslc takes several shaders without linking them.
        size = max(1, min(_BATCH, len(missing) // workers)) if self._is_glslc else 1
        batches = [missing[start : start + size] for start in range(0, len(missing), size)]
        with ThreadPoolExecutor(workers) as pool:
            results = (binary for batch in pool.map(self._run, batches) for binary in batch)
            for done, (source, binary) in enumerate(zip(missing, results), 1):
                binaries[source] = binary
                write_cache("spirv", digest(identity, source), binary)
                if progress:
                    progress("Compiling shaders", done, len(missing))
        return [binaries[source] for source in sources]

    def _accepts(self, source: str) -> bool:
        key = digest(self.identity, source)
        verdict = read_cache("probes", key)
        if verdict is None:
            try:
                self._run([source])
                verdict = b"yes"
            except ToolchainError:
                verdict = b"no"
            write_cache("probes", key, verdict)
        return verdict == b"yes"

    def _run(self, sources: Sequence[str]) -> list[bytes]:
        with tempfile.TemporaryDirectory(prefix="vkdelegate-") as folder:
            names = [f"{index}.comp" for index in range(len(sources))]
            for name, source in zip(names, sources):
                Path(folder, name).write_text(source, "utf-8")
            if self._is_glslc:
                flags = ["--target-env=vulkan1.1", "-c"]
            else:
                flags = ["--target-env", "vulkan1.1", "-o", f"{names[0]}.spv"]
            try:
                result = subprocess.run([self.path, *flags, *names], cwd=folder, capture_output=True, text=True)
            except OSError as error:
                raise ToolchainError(f"cannot run {self.path}: {error.strerror}. Reinstall it") from error
            outputs = [Path(folder, f"{name}.spv") for name in names]
            for source, output in zip(sources, outputs):
                if not output.exists():
                    listing = "\n".join(f"{number:4} {line}" for number, line in enumerate(source.splitlines(), 1))
                    raise ToolchainError(f"{self.path} rejected a shader:\n{listing}\n{result.stdout}{result.stderr}")
            return [output.read_bytes() for output in outputs]


def find_toolchain(target: Target) -> Toolchain:
    """The compiler on PATH that serves the most of `target`'s features."""
    found = [Toolchain(os.path.abspath(path)) for name in _COMPILERS if (path := shutil.which(name))]
    if not found:
        raise ToolchainError(
            "no shader compiler was found on PATH. Install glslc or glslangValidator "
            "(Debian and Ubuntu: `sudo apt install glslang-tools`; elsewhere: the Vulkan SDK)"
        )
    return max(found, key=lambda toolchain: len(toolchain.restrict(target).features))
