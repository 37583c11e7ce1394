"""Finds the plan for a graph on a device: from the cache, or else from the compiler."""

from functools import cache
from pathlib import Path

from vkdelegate import serialization, shaders
from vkdelegate.serialization.files import digest, read_cache, write_cache
from vkdelegate.serialization.graph import decode_graph
from vkdelegate.serialization.plan import Plan, decode_plan, encode_plan
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.toolchain import Progress, find_toolchain


@cache
def _compiler_fingerprint() -> str:
    """Changes with any file that shapes a plan, so that an upgrade or an edit never meets a stale one."""
    folders = [Path(package.__file__ or "").parent for package in (serialization, shaders)]
    folders.append(folders[0].with_name("compiler"))
    files = sorted(path for folder in folders for path in folder.rglob("*.*") if path.suffix != ".pyc")
    return digest(*(path.read_bytes() for path in files))


def plan_for(graph: bytes, target: Target, progress: Progress | None) -> Plan:
    toolchain = find_toolchain(target)
    target = toolchain.restrict(target)
    key = digest(graph, repr(target), toolchain.identity, _compiler_fingerprint())
    if stored := read_cache("plans", key):
        return decode_plan(stored)

    from vkdelegate.compiler.planner import compile_graph  # slow to import, and a warm load does without

    plan = compile_graph(decode_graph(graph), target, toolchain, progress)
    write_cache("plans", key, encode_plan(plan))
    return plan
