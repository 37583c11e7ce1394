"""Compiles GLSL to SPIR-V with one compiler, in parallel and through the disk cache."""

import math
import os
import re
import subprocess
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from vkdelegate.serialization.cache import read_cache, write_cache
from vkdelegate.serialization.errors import ToolchainError
from vkdelegate.serialization.files import NoTemporaryFolderError, digest, temporary_folder
from vkdelegate.serialization.target import Target
from vkdelegate.shaders import slang_library

Progress = Callable[[str, int, int], None]  # what is being done, how much is finished, and out of how much

_BATCH = 8
_TIMEOUT_SECONDS = 300
_BASE_EXTENSION = "GL_EXT_control_flow_attributes"
EXTENSIONS = {
    "storage8": "GL_EXT_shader_8bit_storage",
    "storage16": "GL_EXT_shader_16bit_storage",
    "float16": "GL_EXT_shader_explicit_arithmetic_types_float16",
    "subgroups": "GL_KHR_shader_subgroup_shuffle",
    "special_floats": "GL_EXT_spirv_intrinsics",
    # Through raw SPIR-V, which compilers learnt years before GL_EXT_integer_dot_product.
    "integer_dot": "GL_EXT_spirv_intrinsics",
    "cooperative_matrix": "GL_KHR_cooperative_matrix",
}


class RejectedShaderError(ToolchainError):
    def __init__(self, compiler: str, source: str, messages: str) -> None:
        blamed = set(map(int, re.findall(r"(?m)^(?:ERROR: )?\S+:(\d+):", messages)))
        # After a #line, the numbers are those of a user's template, and what comes before it is ours.
        lines: dict[int, str] = {}
        number = 1
        for line in source.splitlines():
            if line.startswith("#line "):
                number = int(line.split()[1])
                lines = {key: text for key, text in lines.items() if key < number}
            else:
                lines[number], number = line, number + 1
        listing = "".join(f"\nline {number}: {lines[number].strip()}" for number in sorted(blamed.intersection(lines)))
        super().__init__(f"{compiler} rejected a shader:{listing}\n{messages.strip()}")
        self.messages = messages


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
        return "glslc" in Path(self.path).name

    @property
    def works(self) -> bool:
        return self._accepts([])

    def serves(self, target: Target) -> bool:
        """Whether it works, with every feature of `target`."""
        return self._accepts([name for name in target.features if name in EXTENSIONS])

    def lost_features(self, target: Target) -> list[str]:
        """The features of `target` that this compiler is too old for."""
        if self.serves(target):
            return []
        wanted = [name for name in target.features if name in EXTENSIONS]
        with ThreadPoolExecutor() as pool:
            return [name for name, works in zip(wanted, pool.map(self._accepts, zip(wanted))) if not works]

    def restrict(self, target: Target) -> Target:
        return target.without(*self.lost_features(target))

    def compile(
        self,
        sources: Iterable[str],
        progress: Progress | None = None,
        on_compiled: Callable[[str, bytes], None] | None = None,
    ) -> list[bytes]:
        """It begins while a generator is still writing the later sources.

        Other threads give `on_compiled` each source that the cache lacked, and its binary.
        """
        identity, workers = self.identity, os.cpu_count() or 1

        def run(batch: Sequence[str]) -> list[bytes]:
            made = self._run(batch)
            for source, binary in zip(batch, made):
                write_cache("spirv", digest(identity, source), binary)
                if on_compiled:
                    on_compiled(source, binary)
            return made

        # Start-up dominates a compile, and only glslc takes several shaders without linking them.
        size = _BATCH if self._is_glslc else 1
        given, missing, binaries = list[str](), list[str](), dict[str, bytes]()
        pool, batches = ThreadPoolExecutor(workers), list[Future[list[bytes]]]()
        try:
            for source in sources:
                given.append(source)
                if source not in binaries:
                    binaries[source] = read_cache("spirv", digest(identity, source)) or b""
                    missing += [] if binaries[source] else [source]
                if len(missing) == (len(batches) + 1) * size:
                    batches.append(pool.submit(run, missing[-size:]))
            rest = missing[len(batches) * size :]
            share = max(math.ceil(len(rest) / workers), 1)
            batches += [pool.submit(run, rest[start : start + share]) for start in range(0, len(rest), share)]
            results = (binary for batch in batches for binary in batch.result())
            for done, (source, binary) in enumerate(zip(missing, results), 1):
                binaries[source] = binary
                if progress:
                    progress("Compiling shaders", done, len(missing))
        finally:
            pool.shutdown(cancel_futures=True)
        return [binaries[source] for source in given]

    def _accepts(self, features: Sequence[str]) -> bool:
        extensions = dict.fromkeys((_BASE_EXTENSION, *map(EXTENSIONS.__getitem__, features)))
        source = "\n".join(["#version 450", *(f"#extension {name} : require" for name in extensions), "void main() {}"])
        key = digest(self.identity, source)
        if (verdict := read_cache("probes", key)) is not None:
            return verdict == b"yes"
        try:
            self._run([source])
        except NoTemporaryFolderError:
            raise
        except ToolchainError as error:
            # Only a complaint about an extension is final. A missing library or a signal may be gone next time.
            if isinstance(error, RejectedShaderError) and "extension" in error.messages:
                write_cache("probes", key, b"no")
            return False
        write_cache("probes", key, b"yes")
        return True

    def _run(self, sources: Sequence[str]) -> list[bytes]:
        is_library = slang_library.NAME in Path(self.path).name
        return list(map(self._call_library, sources)) if is_library else self._run_program(sources)

    def _call_library(self, source: str) -> bytes:
        try:
            binary, messages = slang_library.compile_source(self.path, source)
        except (OSError, AttributeError) as error:
            raise ToolchainError(f"cannot use {self.path}: {error}. Reinstall slangpy") from error
        if binary is None:
            raise RejectedShaderError(self.path, source, messages)
        return binary

    def _run_program(self, sources: Sequence[str]) -> list[bytes]:
        with temporary_folder() as folder:
            names = [f"{index}.comp" for index in range(len(sources))]
            for name, source in zip(names, sources):
                Path(folder, name).write_text(source, "utf-8")
            if self._is_glslc:
                flags = ["--target-env=vulkan1.1", "-c"]
            else:
                flags = ["--target-env", "vulkan1.1", "-o", f"{names[0]}.spv"]
            command = [self.path, *flags, *names]
            try:
                result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
            except (OSError, subprocess.TimeoutExpired) as error:
                raise ToolchainError(f"cannot run {self.path}: {error}. Reinstall it") from error
            outputs = [Path(folder, f"{name}.spv") for name in names]
            for source, output in zip(sources, outputs):
                if not output.exists():
                    raise RejectedShaderError(self.path, source, result.stdout + result.stderr)
            return [output.read_bytes() for output in outputs]
