"""torch traces as if every dynamic size were at least 2, and notes nothing where the model differs at 1 or 0.

So a program is tried at those sizes, and a run may have them only if the trace held.
"""

import copy
import logging
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_leaves, tree_unflatten

from vkdelegate.backend.examples import user_placeholders

_log = logging.getLogger("vkdelegate")
_AGREEMENT = 1e-3
# By the environment of a trace's symbols, which every program that is made from the trace shares.
_lowest: weakref.WeakKeyDictionary[Any, dict[sympy.Symbol, int]] = weakref.WeakKeyDictionary()

Assignment = Mapping[sympy.Symbol, int]


def lowest_size(symbol: sympy.Symbol, environment: Any) -> int:
    """Of a symbol that was traced from 2 on."""
    return _lowest.get(environment, {}).get(symbol, 1)


def try_edge_sizes(program: ExportedProgram, model: torch.nn.Module | None = None) -> None:
    """Without `model`, only the trace's own shapes can be checked, and not the branches that it never took."""
    inputs, examples = user_placeholders(program), tree_leaves(program.example_inputs)
    if len(inputs) != len(examples) or any(getattr(example, "is_meta", False) for example in examples):
        return
    axes: dict[sympy.Symbol, tuple[Any, str]] = {}
    traced: dict[sympy.Symbol, int] = {}
    for node, example in zip(inputs, examples):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                axes.setdefault(size.node.expr, (size.node.shape_env, f"{node.name}.shape[{axis}]"))
                traced[size.node.expr] = example.shape[axis]

    for symbol, (environment, name) in axes.items():
        known = _lowest.setdefault(environment, {})
        if symbol in known or environment.var_to_range[symbol].lower != 2:
            continue
        if _holds(program, model, {**traced, symbol: 1}) is False:
            _log.warning("The trace does not hold where %s is 1, so runs need 2 or more there", name)
            known[symbol] = 2
        else:
            asks_for_zero = symbol in program.range_constraints and program.range_constraints[symbol].lower == 0
            known[symbol] = 0 if asks_for_zero and _holds(program, model, {**traced, symbol: 0}) else 1


def _holds(program: ExportedProgram, model: torch.nn.Module | None, sizes: Assignment) -> bool | None:
    """None if the examples, cut to these sizes, cannot tell."""
    expected = None
    if model is not None and (twin := _attempt(lambda: _with_own_state(model))):
        expected = _attempt(lambda: _run_model(twin, program, _inputs_at(program, sizes)))
    checker = _ShapeChecker(program, sizes)
    results = _attempt(lambda: checker.results(_inputs_at(program, sizes)))
    if checker.has_strayed:
        return False
    if results is None:
        return None if expected is None else False
    if model is None or twin is None:
        return True
    return expected is not None and len(results) == len(expected) and all(map(_agree, results, expected))


def _attempt(action: Callable[[], Any]) -> Any:
    """None if it fails. Both sides of a comparison draw the same random numbers."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            return action()
        except Exception:  # a model may raise anything
            return None


def _with_own_state(model: torch.nn.Module) -> torch.nn.Module:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _run_model(model: torch.nn.Module, program: ExportedProgram, inputs: list[Any]) -> list[Any]:
    args, kwargs = tree_unflatten(inputs, program.call_spec.in_spec)
    return list(tree_leaves(model(*args, **kwargs)))


def _evaluated(shape: Iterable[Any], sizes: Assignment) -> list[Any]:
    return [sympy.sympify(size.node.expr.xreplace(sizes) if isinstance(size, torch.SymInt) else size) for size in shape]


def _inputs_at(program: ExportedProgram, sizes: Assignment) -> list[Any]:
    def cut(example: Any, node: fx.Node) -> Any:
        if not isinstance(example, torch.Tensor):
            return example
        part = example[tuple(slice(int(size)) for size in _evaluated(node.meta["val"].shape, sizes))].clone()
        # On zeros or ones, different branches may agree.
        return part.add_(torch.rand_like(part)) if part.is_floating_point() else part

    return list(map(cut, tree_leaves(program.example_inputs), user_placeholders(program)))


def _agree(result: Any, expected: Any) -> bool:
    """Axes of size 1 do not count, since `squeeze()` takes one more of them."""
    if result is None or expected is None:
        return result is expected
    a, b = (torch.as_tensor(value).squeeze() for value in (result, expected))
    if a.shape != b.shape or not b.is_floating_point():
        return torch.equal(a, b)
    scale = float(b.nan_to_num(0, 0, 0).abs().max()) if b.numel() else 0
    return torch.allclose(a.to(b.dtype), b, rtol=0, atol=_AGREEMENT * scale, equal_nan=True)


class _ShapeChecker(fx.Interpreter):
    """Runs a program, and notes a result that has another shape than the trace gives it, as `x[:2]` has at 1."""

    def __init__(self, program: ExportedProgram, sizes: Assignment) -> None:
        super().__init__(program.graph_module)
        self.has_strayed = False
        self._program, self._sizes = program, sizes

    def results(self, inputs: list[Any]) -> list[Any]:
        program, given = self._program, iter(inputs)
        tensors: dict[Any, Any] = {**program.state_dict, **program.constants}

        def argument(spec: Any) -> Any:
            if spec.kind == InputKind.USER_INPUT:
                return next(given)
            return tensors[spec.target] if spec.kind == InputKind.PARAMETER else tensors[spec.target].clone()

        results = self.run(*map(argument, program.graph_signature.input_specs))
        return list(results[len(results) - len(program.graph_signature.user_outputs) :])

    def run_node(self, node: fx.Node) -> Any:
        result, example = super().run_node(node), node.meta.get("val")
        if isinstance(result, torch.Tensor) and isinstance(example, torch.Tensor):
            traced = _evaluated(example.shape, self._sizes)
            if all(size.is_number for size in traced):
                self.has_strayed |= [n for n in traced if n != 1] != [n for n in result.shape if n != 1]
        return result
