"""The public partitioner, which adds the user's choices to the compiler's."""

import operator
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import fx

from vkdelegate.backend.modules import as_names, modules_of
from vkdelegate.backend.partitioning import BasePartitioner
from vkdelegate.backend.settings import TargetNames, make_settings
from vkdelegate.backend.translator import is_size, operator_name
from vkdelegate.serialization.graph import Precision, StorageKind
from vkdelegate.shaders.discovery import Compiler


class VulkanPartitioner(BasePartitioner):
    """Delegates every node that vkdelegate can run and the lists allow.

    `precision="fp32"` never computes in less. `"fp16"` stores weights and activations in half, and sums in single,
    except in `fp32_modules`.

    The file carries a plan for the minimum profile, and one for each profile or target file in `targets`; `None`
    stores no plan. `compiler` names the glslc or glslangValidator that compiles them. `storage="texture"` keeps
    activations in images.

    An operator is given as `torch.ops.aten.add`, one of its overloads, an edge operator, or a name such as
    `"aten.add"`. A module is given as a class, a class's name, or a path such as `"encoder.layers.0"`, and covers
    everything inside it. A block list wins over an allow list.
    """

    def __init__(
        self,
        *,
        precision: Precision = "fp32",
        fp32_modules: Iterable[type | str] = (),
        targets: TargetNames | None = (),
        storage: StorageKind = "buffer",
        compiler: Compiler = None,
        operator_blocklist: Iterable[object] | None = None,
        operator_allowlist: Iterable[object] | None = None,
        nn_module_blocklist: Iterable[type | str] | None = None,
        nn_module_allowlist: Iterable[type | str] | None = None,
    ) -> None:
        super().__init__(make_settings(precision, storage, targets, compiler, fp32_modules))
        self._blocked_operators, self._allowed_operators = _names(operator_blocklist), _names(operator_allowlist)
        self._blocked_modules, self._allowed_modules = _names(nn_module_blocklist), _names(nn_module_allowlist)

    def refusal(self, node: fx.Node) -> str | None:
        if node.target is not operator.getitem and not is_size(node):
            operators, modules = set(_operators_of(node)), set(modules_of(node))
            for kind, names, blocked, allowed in (
                ("operator", operators, self._blocked_operators, self._allowed_operators),
                ("module", modules, self._blocked_modules, self._allowed_modules),
            ):
                if blocked and names.intersection(blocked):
                    return f"its {kind} is on the block list"
                if allowed is not None and names.isdisjoint(allowed):
                    return f"its {kind} is not on the allow list"
        return super().refusal(node)


def _names(entries: Iterable[object] | None) -> Collection[str] | None:
    return None if entries is None else as_names(entries)


def _operators_of(node: fx.Node) -> Iterator[str]:
    """The node's operator and those that it was decomposed from, with and without the overload."""
    targets = [operator_name(node)]
    sources: list[Any] = list(node.meta.get("from_node") or ())
    while sources:
        source = sources.pop()
        targets.append(str(source.target))
        sources += source.from_node
    for target in targets:
        yield from (target, target.rpartition(".")[0])
