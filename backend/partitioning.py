"""Chooses the nodes to delegate, by asking the compiler, and groups them into partitions."""

import logging
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from vkdelegate.backend.anchor import anchored, has_anchor, with_anchor
from vkdelegate.backend.control_flow.flattening import construct_around, construct_of, has_control_flow
from vkdelegate.backend.control_flow.operators import has_marks
from vkdelegate.backend.guards import (
    is_met_within_bounds,
    unseen_guards,
    with_checked_selections_in_use,
    with_guarded_inputs_in_use,
)
from vkdelegate.backend.modules import modules_of
from vkdelegate.backend.nonzero import flatten_nonzero
from vkdelegate.backend.numbers import is_checked_on_the_device
from vkdelegate.backend.preprocess import VkDelegate
from vkdelegate.backend.progress import counted
from vkdelegate.backend.recurrent import RECURRENT
from vkdelegate.backend.rewrites import (
    check_trace,
    decomposed,
    kept_whole,
    with_lowerable_operators,
    with_own_operators,
)
from vkdelegate.backend.sampling import simplify_sampling
from vkdelegate.backend.scalars import pin_scalar_dtypes
from vkdelegate.backend.settings import Settings
from vkdelegate.backend.state import buffers_left, make_mutations_explicit, tag_state
from vkdelegate.backend.translator import (
    USER_NAME,
    Translator,
    aten_overload,
    is_data_check,
    is_float_item,
    is_item,
    is_size,
    is_size_check,
    module_path,
    only_asserts,
    operator_name,
)
from vkdelegate.backend.typical_shapes import symbol_values
from vkdelegate.compiler.ops.lowering import lower_node
from vkdelegate.compiler.ops.measures import UNMEASURED, is_measure
from vkdelegate.serialization.errors import ExportError, UnsupportedError

_log = logging.getLogger("vkdelegate")

_BY_BOUNDS = "the bounds of a partition's input make it"
_NOT_A_TENSOR = torch.SymInt | torch.SymFloat | torch.SymBool | None


@dataclass(frozen=True)
class CpuNode:
    """A node that was not delegated."""

    name: str
    op: str
    module_path: str
    reason: str


class BasePartitioner(Partitioner):
    """Delegates every node that the compiler can lower."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._cpu_nodes: list[CpuNode] = []
        self._unmatched_modules = set(settings.fp32_modules)

    @property
    def cpu_nodes(self) -> tuple[CpuNode, ...]:
        """Every node that this partitioner has left on the CPU, with the reason."""
        return tuple(self._cpu_nodes)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        check_trace(exported_program)
        # Every method passes here before any is partitioned.
        self._unmatched_modules.difference_update(*map(modules_of, exported_program.graph.nodes))
        program = with_guarded_inputs_in_use(self._as_delegable(with_checked_selections_in_use(exported_program)))
        return with_anchor(make_mutations_explicit(pin_scalar_dtypes(simplify_sampling(flatten_nonzero(program)))))

    def _as_delegable(self, original: ExportedProgram) -> ExportedProgram:
        """Control flow and recurrent layers are delegated whole, or else left as they are."""
        own = with_own_operators(original)
        program = with_lowerable_operators(own)
        for node in () if own is original else decomposed(program).graph.nodes:
            construct = construct_around(node) or (node.target is RECURRENT and "recurrent layer")
            if construct and (reason := self.refusal(node)):
                problem = f"{operator_name(node)} in a {construct} stays on the CPU, because {reason}"
                if construct == "while_loop":
                    raise ExportError(f"{problem}, and ExecuTorch has no such loop. Move it out of the loop")
                _log.warning("The model's branches and loops are left to ExecuTorch: %s", problem)
                return with_lowerable_operators(original)
        return program

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[torch._ops.OpOverload], Callable[[fx.Node], bool] | None]:
        if has_control_flow(ep):
            return [], None  # ExecuTorch fails on a body that has an operator which it was told to keep
        candidates = [node for node in ep.graph.nodes if aten_overload(node) in kept_whole()]
        kept = [op for op in kept_whole() if any(aten_overload(node) == op for node in candidates)]
        # A filter costs ExecuTorch another trace of the model, so it is given only when it would refuse a node.
        return kept, (lambda node: not self.refusal(node)) if any(map(self.refusal, candidates)) else None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        calls = [node for node in exported_program.graph.nodes if node.op == "call_function"]
        refusals = {node: reason for node in counted("Choosing operators", calls) if (reason := self.refusal(node))}
        tags = anchored(exported_program, _group(exported_program.graph, refusals))
        for node, tag in tags.items():
            node.meta["delegation_tag"] = tag
        for item in filter(is_item, calls):
            item.meta[USER_NAME] = f"{item.args[0]}.item()"
        tag_constant_data(exported_program)
        cpu_state = tag_state(exported_program, tags)
        self._report(refusals, cpu_state)
        for check in filter(is_size_check, refusals):
            # Each new trace repeats the checks that were turned into tensors before the anchor was added.
            if refusals[check] != _BY_BOUNDS and not (has_anchor(exported_program) and is_checked_on_the_device(check)):
                _log.warning("Runs do not make this check, because %s: %s", refusals[check], check.args[1])
        for guard in unseen_guards(exported_program.graph, tags):
            _log.warning("Runs do not check the trace's guard %s. Lower it with to_edge_transform_and_lower", guard)
        for name in sorted(self._unmatched_modules.difference(*map(modules_of, calls))):
            _log.warning("No module of the program is named '%s', so fp32_modules keeps nothing for it", name)
        self._unmatched_modules.clear()
        left = dict.fromkeys((*buffers_left(exported_program), *cpu_state))
        signature = exported_program.graph_signature
        arity = [len(signature.user_inputs), len(signature.user_outputs)]
        values = [symbol_values(exported_program, shapes) for shapes in self._settings.typical_shapes]
        settings = replace(
            self._settings, symbol_values=values, arity=arity, cpu_buffers=list(left), cpu_state=list(cpu_state)
        )
        delegation = DelegationSpec(VkDelegate.__name__, settings.as_specs())
        return PartitionResult(exported_program, dict.fromkeys(tags.values(), delegation))

    def refusal(self, node: fx.Node) -> str | None:
        """Why `node` stays on the CPU, or None if it is delegated."""
        source = node.args[0] if node.target is operator.getitem else None
        if isinstance(source, fx.Node):
            return self.refusal(source)
        if construct_of(node):
            return "branches and loops are delegated only if all of their operators are, and not by `to_backend`"
        try:
            if is_size_check(node):
                items_reach_the_host = not has_marks(node.graph)
                if items_reach_the_host and is_checked_on_the_device(node):
                    return "its number comes from data"
                if is_met_within_bounds(node) and items_reach_the_host and self._hands_over(node):
                    return _BY_BOUNDS
                return None if all(map(is_size, node.all_input_nodes)) else "its condition is not one of sizes alone"
            if _is_step(node) and is_size(node):
                return next(filter(None, map(self.refusal, node.users)), None)
            if is_size(node):
                Translator().value(node)
                return None
            if is_float_item(node) and len(node.users) == 1 and (user := next(iter(node.users))).op != "output":
                return self.refusal(user)
            if not (is_data_check(node) or _is_measured_item(node)) and isinstance(node.meta.get("val"), _NOT_A_TENSOR):
                return "it works on a number that is not a size"
            lowered = lower_node(Translator().node(node))
        except UnsupportedError as error:
            return str(error)
        if _sizes_from_data(node) - _sizes_from_data(*node.all_input_nodes) and not any(map(is_measure, lowered)):
            return UNMEASURED
        results = range(len(lowered))
        if any(user.target is operator.getitem and user.users and user.args[1] not in results for user in node.users):
            return "the model uses a result that serves the backward pass"
        return None

    def _hands_over(self, check: fx.Node) -> bool:
        """Whether a partition gets the number anyway. torch 2.11 needs its range checked before, to trace the call."""
        items = [item for holds in check.all_input_nodes for item in holds.all_input_nodes if is_item(item)]
        users = (user for item in items for user in item.users if isinstance(user.meta.get("val"), torch.Tensor))
        return len(items) == 1 and not all(map(self.refusal, users))

    def _report(self, refusals: Mapping[fx.Node, str], cpu_state: Mapping[str, str]) -> None:
        left = [
            CpuNode(node.name, operator_name(node), module_path(node), reason)
            for node, reason in refusals.items()
            if node.target is not operator.getitem
            and not (is_item(node) or only_asserts(node) or operator_name(node) == "executorch_call_delegate")
        ]
        left += [CpuNode(name, "aten.copy_.default", name.rpartition(".")[0], why) for name, why in cpu_state.items()]
        self._cpu_nodes += left
        for node in left:
            place = f" in {node.module_path}" if node.module_path else ""
            _log.warning("%s (%s%s) stays on the CPU: %s", node.name, node.op, place, node.reason)


def _sizes_from_data(*nodes: fx.Node) -> set[object]:
    examples = tree_leaves([node.meta.get("val") for node in nodes])
    sizes = (size for x in examples for size in (x.shape if isinstance(x, torch.Tensor) else [x]))
    return {symbol for size in sizes if isinstance(size, torch.SymInt) for symbol in free_unbacked_symbols(size)}


def _is_measured_item(node: fx.Node) -> bool:
    """The runtime hands an integer from one partition to the next, but none can end inside a branch or a loop."""
    return is_item(node) and isinstance(node.meta.get("val"), torch.SymInt) and has_marks(node.graph)


def _is_step(node: fx.Node) -> bool:
    """Whether it is a number that no partition can take as an input."""
    return isinstance(node.meta.get("val"), torch.SymFloat | torch.SymBool | bool)


def _group(graph: fx.Graph, refusals: Mapping[fx.Node, str]) -> dict[fx.Node, str]:
    """Tag each delegated node by how often a path to it has left the GPU. That gives few partitions and no cycle."""
    delegated = {node for node in graph.nodes if node.op == "call_function" and node not in refusals}
    while True:
        departures: Counter[fx.Node] = Counter()
        for node in graph.nodes:
            leaves = node not in delegated
            departures[node] = max(
                (departures[source] + (leaves and source in delegated) for source in node.all_input_nodes), default=0
            )
        for node in filter(is_float_item, delegated):
            departures[node] = departures[next(iter(node.users))]
        # ExecuTorch's operators cannot take a size from a delegate, so they compute those that they need.
        shared_sizes = {
            node
            for node in delegated
            if is_size(node) or is_size_check(node) or _is_measured_item(node)
            if any(
                user.op != "output" and (user not in delegated or departures[user] != departures[node])
                for user in node.users
            )
            or any(_is_step(source) and source not in delegated for source in node.all_input_nodes)
        }
        if not shared_sizes:
            return {node: f"vkdelegate{departures[node]}" for node in graph.nodes if node in delegated}
        delegated -= shared_sizes
