"""The public partitioner, which adds the user's choices to the compiler's."""

import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import fx

from vkdelegate.backend.control_flow.operators import is_mark
from vkdelegate.backend.modules import as_names, modules_of
from vkdelegate.backend.partitioning import BasePartitioner
from vkdelegate.backend.settings import TargetNames, make_settings
from vkdelegate.backend.translator import is_data_check, is_size, is_size_check, operator_name
from vkdelegate.backend.typical_shapes import TypicalShapes
from vkdelegate.partitioner.compile_options import with_compile_options
from vkdelegate.serialization.graph import Precision, StorageKind
from vkdelegate.shaders.discovery import Compiler


class VulkanPartitioner(BasePartitioner):
    """Delegates every node that vkdelegate can run and the lists allow.

    `compile_options` and the four lists are those of ExecuTorch's own Vulkan partitioner.

    `precision="fp32"`, the default, never computes in less. `"fp16"` stores weights and activations in half,
    and sums in single, except in `fp32_modules`. `"fp16-fast"` also multiplies in half.

    The file carries a plan for the minimum profile, and one for each profile or target file in `targets`; `None`
    stores no plan. `compiler` names the glslc or glslangValidator that compiles them. `storage="texture"` keeps
    activations in images.

    Each of the `typical_shapes` gets a plan of its own, as fast as a static export. It is a shape of the first dynamic
    input, or a dict of shapes by input name.

    An operator is given as `torch.ops.aten.add`, one of its overloads, an edge operator, or a name such as
    `"aten.add"`. A module is given as a class, part of a class's name, or a path such as `"encoder.layers.0"`, and
    covers everything inside it. A block list wins over an allow list.
    """

    def __init__(
        self,
        compile_options: Mapping[str, Any] | None = None,
        operator_blocklist: Iterable[object] | None = None,
        operator_allowlist: Iterable[object] | None = None,
        nn_module_blocklist: Iterable[type | str] | None = None,
        nn_module_allowlist: Iterable[type | str] | None = None,
        *,
        precision: Precision | None = None,
        fp32_modules: Iterable[type | str] = (),
        targets: TargetNames | None = (),
        storage: StorageKind = "buffer",
        compiler: Compiler = None,
        typical_shapes: TypicalShapes = (),
    ) -> None:
        settings = make_settings(
            "fp32" if precision is None else precision, storage, targets, compiler, fp32_modules, typical_shapes
        )
        super().__init__(with_compile_options(settings, compile_options, is_precision_given=precision is not None))
        self._blocked_operators, self._allowed_operators = _names(operator_blocklist), _names(operator_allowlist)
        self._blocked_modules, self._allowed_modules = _names(nn_module_blocklist), _names(nn_module_allowlist)

    def refusal(self, node: fx.Node) -> str | None:
        if not any(is_exempt(node) for is_exempt in (_is_getitem, is_size, is_size_check, is_data_check, is_mark)):
            operators, modules = set(_operators_of(node)), set(modules_of(node))
            modules |= _parts_of_class_names(node, (*(self._blocked_modules or ()), *(self._allowed_modules or ())))
            for kind, names, blocked, allowed in (
                ("operator", operators, self._blocked_operators, self._allowed_operators),
                ("module", modules, self._blocked_modules, self._allowed_modules),
            ):
                if blocked and names.intersection(blocked):
                    return f"its {kind} is on the block list"
                if allowed is not None and names.isdisjoint(allowed):
                    return f"its {kind} is not on the allow list"
        return super().refusal(node)


def _is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def _names(entries: Iterable[object] | None) -> Collection[str] | None:
    return None if entries is None else as_names(entries)


def _parts_of_class_names(node: fx.Node, names: Iterable[str]) -> set[str]:
    """ExecuTorch's partitioner matches any part of a class's full name. A path, such as "fc", is no such part."""
    classes = [str(kind) for _, kind in (node.meta.get("nn_module_stack") or {}).values()]
    parts = (
        name for name in names if name != name.lower() or name.startswith(("torch.", "transformers.", "executorch."))
    )
    return {name for name in parts if any(name in kind for kind in classes)}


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
