"""Makes a causal model that computes in single from weights that stay as they are stored: in 16 bits, or as codes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

from vkdelegate.backend.compact import Codes, hold_compactly
from vkdelegate.serialization.errors import ExportError
from vkdelegate.tools.checkpoints import Checkpoint

Stored = torch.Tensor | Codes

_LARGE_ELEMENTS = 1 << 16
_FIRST_MARK = 1 << 23  # far above any real weight, and still exact in single


def _stays_compact(weight: Stored) -> bool:
    if isinstance(weight, Codes):
        return True
    return weight.dtype in (torch.float16, torch.bfloat16) and weight.dim() > 1 and weight.numel() >= _LARGE_ELEMENTS


def assemble(name: str, config: Any, weights: Mapping[str, Stored]) -> Checkpoint:
    """transformers is given a stand-in for each compact weight: one number, repeated, that tells which it is.

    It renames, ties and stacks those as it would the weights, which then take their places.
    """
    compact = list({id(weight): weight for weight in weights.values() if _stays_compact(weight)}.values())
    stand_ins = {id(x): torch.tensor(float(_FIRST_MARK + number)).expand(x.shape) for number, x in enumerate(compact)}
    transformers.logging.disable_progress_bar()
    try:
        model, found = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
            None,
            config=config,
            state_dict={key: stand_ins.get(id(weight), weight) for key, weight in weights.items()},
            dtype=torch.float32,
            output_loading_info=True,
        )
    except Exception as error:  # transformers raises many kinds
        raise ExportError(f"the weights of {name} do not make a causal language model: {error}") from error

    places = defaultdict(list)
    for module in model.modules():
        for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if marks := _marks(tensor):
                places[marks, tensor.shape].append((module, key))
    for (marks, shape), holders in places.items():
        hold_compactly(_joined(name, [compact[mark] for mark in marks], shape), holders)
    return Checkpoint(name, model.eval(), found["missing_keys"], found["unexpected_keys"])


def _marks(tensor: torch.Tensor) -> tuple[int, ...]:
    """Which stand-ins its rows come from, in order."""
    if tensor.dim() < 2 or tensor.dtype != torch.float32 or not tensor.numel():
        return ()
    firsts = tensor.detach()[..., 0].flatten()
    is_marked = bool(((firsts >= _FIRST_MARK) & (firsts < 2 * _FIRST_MARK)).all())
    return tuple(int(mark) - _FIRST_MARK for mark in firsts.unique_consecutive()) if is_marked else ()


def _joined(name: str, parts: Sequence[Stored], shape: torch.Size) -> Stored:
    """The matrices of all experts become one stack."""
    if len(parts) == 1 and parts[0].shape == shape:
        return parts[0]
    codes = [part for part in parts if isinstance(part, Codes) and part.shape[-1] == shape[-1]]
    if len(codes) < len(parts) or sum(part.shape.numel() for part in parts) != shape.numel():
        raise ExportError(f"transformers rearranges the weights of {name} in a way that their codes cannot follow")
    stacks = (torch.cat(tensors) for tensors in zip(*((part.codes, part.scales, part.zeros) for part in codes)))
    all_codes, scales, zeros = (stack.view(*shape[:-1], -1) for stack in stacks)
    return Codes(all_codes, scales, zeros, codes[0].bits)
