"""Matches nodes against the modules and operators that a user names."""

from collections.abc import Iterable, Iterator

from torch import fx


def as_names(entries: Iterable[object]) -> list[str]:
    def name(entry: object) -> str:
        if isinstance(entry, type):
            return f"{entry.__module__}.{entry.__qualname__}"
        is_edge = "Edge" in type(entry).__name__
        return str(getattr(entry, "_op", entry) if is_edge else entry).replace("::", ".")

    return sorted(map(name, [entries] if isinstance(entries, str) else entries))


def modules_of(node: fx.Node) -> Iterator[str]:
    """Every name by which a user could mean a module that holds `node`."""
    for path, kind in (node.meta.get("nn_module_stack") or {}).values():
        # A container such as ModuleList is never called, so it shows only as part of a path.
        yield from (path[:end] for end, character in enumerate(f"{path}.") if character == ".")
        yield from (str(kind), str(kind).rpartition(".")[2])
