"""Expands a template's YAML file into its variants, and renders one of them."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

import jinja2
import yaml

from vkdelegate.serialization.target import Target

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("vkdelegate.shaders"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


@dataclass(frozen=True)
class Variant:
    """A template with one choice made on each of its axes."""

    template: str
    choices: tuple[tuple[str, Any], ...]
    features: frozenset[str]

    def __getitem__(self, name: str) -> Any:
        return dict(self.choices)[name]

    def __str__(self) -> str:
        return f"{self.template}({', '.join(f'{name}={value}' for name, value in self.choices)})"


@cache
def declared_variants(template: str) -> tuple[Variant, ...]:
    """Every combination of the axes in `templates/<template>.yaml`.

    An axis is a list. An entry is a plain value, or a mapping that sets several names at once and may
    list the features that it `needs`.
    """
    text = (resources.files("vkdelegate.shaders") / "templates" / f"{template}.yaml").read_text("utf-8")
    declaration = yaml.safe_load(text)
    axes = [
        [entry if isinstance(entry, dict) else {axis: entry} for entry in entries]
        for axis, entries in declaration["axes"].items()
    ]
    return tuple(
        Variant(
            template,
            tuple((name, value) for entry in entries for name, value in entry.items() if name != "needs"),
            frozenset(feature for entry in (declaration, *entries) for feature in entry.get("needs", ())),
        )
        for entries in itertools.product(*axes)
    )


def supported_variants(template: str, target: Target) -> list[Variant]:
    return [variant for variant in declared_variants(template) if variant.features.issubset(target.features)]


def render(variant: Variant, context: Mapping[str, Any]) -> str:
    return _environment.get_template(f"{variant.template}.glsl").render({**dict(variant.choices), **context})
