"""Loads a Hugging Face checkpoint, and makes sure that what is exported is what it holds."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.export import ExportedProgram

from vkdelegate.serialization.errors import ExportError

_log = logging.getLogger("vkdelegate")
_NAMES_SHOWN = 4
_TRAINING_COUNTER = "num_batches_tracked"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    model: Any
    missing: Collection[str]  # weights that transformers made up
    left_over: Collection[str]  # weights that the model has no place for

    def check_use(self, programs: ExportedProgram | Mapping[str, ExportedProgram], exported: torch.nn.Module) -> None:
        """`exported` is the model, or the part of it that the user was told of."""
        used = set().union(*map(_used_weights, programs.values() if isinstance(programs, Mapping) else [programs]))
        weights = dict(self.model.named_parameters(remove_duplicate=False))
        if made_up := [name for name in self.missing if id(weights.get(name)) in used]:
            raise ExportError(
                f"{self.name} lacks weights that {type(self.model).__name__} needs, so its results would be random: "
                f"{_listed(made_up)}. Export a checkpoint that was saved from that class"
            )
        unread = set(map(id, exported.parameters())) - used
        idle = [name for name, weight in weights.items() if id(weight) in unread and name not in self.missing]
        if unused := [name for name in (*self.left_over, *idle) if not name.endswith(_TRAINING_COUNTER)]:
            _log.warning("The export does not use these weights of %s: %s", self.name, _listed(unused))


def _used_weights(program: ExportedProgram) -> set[int]:
    targets, tensors = program.graph_signature.inputs_to_parameters, program.state_dict
    return {id(tensors[targets[node.name]]) for node in program.graph.nodes if node.name in targets and node.users}


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + more


def _cannot_load(name: str, error: Exception) -> ExportError:
    return ExportError(f"cannot load '{name}'. Give a .pt2 file, or a Hugging Face model's name or folder. {error}")


def load_config(name: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(name)
    except ImportError:
        raise
    except Exception as error:  # transformers raises many kinds
        raise _cannot_load(name, error) from error


def load_checkpoint(name: str, architecture: Any) -> Checkpoint:
    transformers.logging.disable_progress_bar()
    try:
        model, found = architecture.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    except ImportError:
        raise
    except Exception as error:
        raise _cannot_load(name, error) from error
    return Checkpoint(name, model.eval(), found["missing_keys"], found["unexpected_keys"])
