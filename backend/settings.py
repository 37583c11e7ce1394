"""The choices of an export, and their form as ExecuTorch's compile specs."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import get_args

from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch import fx

from vkdelegate.backend.modules import as_names, modules_of
from vkdelegate.backend.typical_shapes import NamedShapes, TypicalShapes, by_input_name
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.graph import Precision, StorageKind
from vkdelegate.serialization.profiles import named_targets, target_from_json
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.discovery import Compiler, installed_compilers

TargetNames = Iterable[str | os.PathLike[str]] | str | os.PathLike[str]


@dataclass(frozen=True)
class Settings:
    precision: Precision = "fp32"
    storage: StorageKind = "buffer"
    targets: dict[str, Target] = field(default_factory=dict)  # beside the baseline
    stores_plans: bool = True
    compiler: str | None = None
    fp32_modules: list[str] = field(default_factory=list)
    external_file_bytes: int | None = None  # weights go to .ptd files of at most this size
    typical_shapes: list[NamedShapes] = field(default_factory=list)
    # What the partitioner has found out about the method.
    symbol_values: list[dict[str, int]] = field(default_factory=list)  # for each typical shape
    arity: list[int] = field(default_factory=list)  # its numbers of inputs and outputs
    cpu_buffers: list[str] = field(default_factory=list)  # that the method reads, and leaves with ExecuTorch
    cpu_state: list[str] = field(default_factory=list)  # those of them that it mutates

    def __post_init__(self) -> None:
        for name, kind in (("precision", Precision), ("storage", StorageKind)):
            if getattr(self, name) not in get_args(kind):
                allowed = " or ".join(map(repr, get_args(kind)))
                raise InputError(f"{name} must be {allowed}, but is {getattr(self, name)!r}")

    def keeps_single(self, node: fx.Node) -> bool:
        return bool(self.fp32_modules) and not set(self.fp32_modules).isdisjoint(modules_of(node))

    def as_specs(self) -> list[CompileSpec]:
        return [CompileSpec(key, json.dumps(value).encode()) for key, value in asdict(self).items()]

    @staticmethod
    def from_specs(specs: Sequence[CompileSpec]) -> "Settings":
        given = {spec.key: json.loads(bytes(spec.value)) for spec in specs}
        targets = {name: target_from_json({"target": fields}) for name, fields in given.pop("targets", {}).items()}
        return Settings(**given, targets=targets)


def make_settings(
    precision: Precision,
    storage: StorageKind,
    targets: TargetNames | None,
    compiler: Compiler,
    fp32_modules: Iterable[type | str],
    typical_shapes: TypicalShapes = (),
) -> Settings:
    """From the arguments that `export` and the partitioner share."""
    if compiler:
        installed_compilers(compiler)
    named = named_targets([targets] if isinstance(targets, str | os.PathLike) else targets or ())
    return Settings(
        precision,
        storage,
        named,
        targets is not None,
        os.fspath(compiler) if compiler else None,
        as_names(fp32_modules),
        typical_shapes=by_input_name(typical_shapes),
    )
