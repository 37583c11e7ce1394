"""The operators that users have registered with shaders of their own."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import torch
import yaml

from vkdelegate.serialization.errors import InputError, UnsupportedError
from vkdelegate.serialization.graph import Argument, Value
from vkdelegate.serialization.symbolic import Expr, ceil_div, product
from vkdelegate.shaders.user_templates import evaluate_expression, render_user_template, without_comments
from vkdelegate.shaders.variants import Variant, expand_variants

_DEFAULT_THREADS = 128
_KEYS = ("axes", "groups", "needs")


@dataclass(frozen=True)
class CustomOperator:
    path: Path  # of the variant file
    groups: str | None
    sources: Mapping[Variant, str]

    def variants_for(self, arguments: Mapping[str, Argument], results: Sequence[Value]) -> Argument:
        """The node's last argument; see Node in graph.fbs."""
        named: dict[str, Argument] = {"out" if len(results) == 1 else f"out{n}": item for n, item in enumerate(results)}
        for name, given in arguments.items():
            named |= {f"{name}{n}": item for n, item in enumerate(given)} if isinstance(given, tuple) else {name: given}
        sizes: dict[str, Any] = {"ceil_div": ceil_div}
        for name, item in named.items():
            if isinstance(item, Value):
                sizes |= {f"{name}_size{axis}": size for axis, size in enumerate(item.shape)}
                sizes[f"{name}_numel"] = product(item.shape)
            else:
                sizes[f"arg_{name}"] = item
        dtype, variants = results[0].dtype, []
        for variant, source in self.sources.items():
            choices = {"threads": _DEFAULT_THREADS, "dtype": dtype, **dict(variant.choices)}
            if choices["dtype"] == dtype:
                groups = self._groups({**sizes, **choices}, results[0])
                variants.append((source, choices["threads"], groups, tuple(sorted(variant.features))))
        if not variants:
            raise UnsupportedError(f"{self.path.name} declares no variant for {dtype}")
        return tuple(variants)

    def _groups(self, variables: Mapping[str, Any], result: Value) -> Argument:
        if self.groups is None:
            return ceil_div(product(result.shape), variables["threads"])
        try:
            groups = evaluate_expression(self.groups, variables)
        except (jinja2.TemplateError, TypeError, ArithmeticError) as error:
            raise InputError(f"{self.path}: 'groups' failed: {error}. It may use {', '.join(variables)}") from error
        if not isinstance(groups, int | Expr):
            raise InputError(f"{self.path}: 'groups' must give an integer. Divide with // or ceil_div")
        return groups


CUSTOM_OPERATORS: dict[torch._ops.OpOverload, CustomOperator] = {}


def register_operator(
    operator: Any, template: str | os.PathLike[str], variants: str | os.PathLike[str] | None = None
) -> None:
    """Run a `torch.library` operator on the GPU, with the GLSL in `template`.

    `variants` is its variant file; by default the template's name with `.yaml`.
    """
    overload = getattr(operator, "_opoverload", None) or getattr(operator, "default", operator)
    if not isinstance(overload, torch._ops.OpOverload) or overload._schema.is_mutable:
        raise InputError(f"{operator} must be an operator such as torch.ops.library.name that mutates no argument")
    path = Path(variants) if variants else Path(template).with_suffix(".yaml")
    try:
        text = Path(template).read_text("utf-8-sig", "replace")
        declaration = yaml.safe_load(path.read_bytes()) or {}
        if not isinstance(declaration, dict) or not set(declaration).issubset(_KEYS):
            raise ValueError(f"its keys must be among {', '.join(_KEYS)}")
        declared = expand_variants(Path(template).stem, declaration)
        if not all(type(threads := dict(v.choices).get("threads", 1)) is int and threads > 0 for v in declared):
            raise ValueError("'threads' must be a positive integer")
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not a usable variant file: {error}") from error
    sources = {
        variant: render_user_template(
            without_comments(text), str(template), {"threads": _DEFAULT_THREADS, **dict(variant.choices)}
        )
        for variant in declared
    }
    groups = declaration.get("groups")
    CUSTOM_OPERATORS[overload] = CustomOperator(path, None if groups is None else str(groups), sources)
