"""What a language model's file holds beside the model, as JSON in its appendix."""

import json
import zlib
from dataclasses import asdict, dataclass, field, fields

from vkdelegate.serialization.errors import InputError, damaged
from vkdelegate.serialization.payload import MAX_PAYLOAD_BYTES
from vkdelegate.serialization.pte import ProgramFile

SAMPLING_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
DRAWS, DRAW_CONTROLS, WORD_BITS = 4, 4, 32  # the shapes of a sampler's inputs follow from these
_ENTRY, _SAMPLER_ENTRY = "text-generation", "sampler"


@dataclass(frozen=True)
class TextModel:
    context: int  # the most tokens, prompt and answer together
    stop_tokens: list[int]
    tokenizer: str | None  # a tokenizer.json
    chat_template: str | None
    special_tokens: dict[str, str]  # variables of the chat template, such as bos_token
    tool_template: str | None = None  # replaces the chat template where there are tools
    sampling: dict[str, float] = field(default_factory=dict)  # the model's own values of SAMPLING_SETTINGS
    is_recurrent: bool = False  # its state sums up the past, so a run starts at 0 or where the last one ended
    sampler: bytes = b""  # a .pte that samples from the logits on the device, in an entry of its own

    def as_appendix(self) -> dict[str, bytes]:
        stored = asdict(self)
        entries = {_SAMPLER_ENTRY: stored.pop("sampler"), _ENTRY: zlib.compress(json.dumps(stored).encode())}
        return {name: data for name, data in entries.items() if data}


def read_text_model(file: ProgramFile) -> TextModel:
    if _ENTRY not in file.appendix:
        raise InputError(f"{file.name} is not a language model. Export one with `--task text-generation`")
    try:
        stored = json.loads(zlib.decompressobj().decompress(file.appendix[_ENTRY], MAX_PAYLOAD_BYTES))
        stored["sampler"] = bytes(file.appendix.get(_SAMPLER_ENTRY, b""))
        return TextModel(**{item.name: stored[item.name] for item in fields(TextModel) if item.name in stored})
    except (zlib.error, ValueError, TypeError) as error:
        raise damaged("its tokenizer cannot be read") from error
