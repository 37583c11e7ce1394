"""What a language model's file holds beside the model, as JSON in its appendix."""

import json
import zlib
from dataclasses import asdict, dataclass, fields

from vkdelegate.serialization.errors import InputError, damaged
from vkdelegate.serialization.payload import MAX_PAYLOAD_BYTES
from vkdelegate.serialization.pte import ProgramFile

_ENTRY = "text-generation"


@dataclass(frozen=True)
class TextModel:
    context: int  # the most tokens, prompt and answer together
    stop_tokens: list[int]
    tokenizer: str | None  # a tokenizer.json
    chat_template: str | None
    special_tokens: dict[str, str]  # variables of the chat template, such as bos_token

    def as_appendix(self) -> dict[str, bytes]:
        return {_ENTRY: zlib.compress(json.dumps(asdict(self)).encode())}


def read_text_model(file: ProgramFile) -> TextModel:
    if _ENTRY not in file.appendix:
        raise InputError(f"{file.name} is not a language model. Export one with `--task text-generation`")
    try:
        stored = json.loads(zlib.decompressobj().decompress(file.appendix[_ENTRY], MAX_PAYLOAD_BYTES))
        return TextModel(*(stored[field.name] for field in fields(TextModel)))
    except (zlib.error, ValueError, KeyError, TypeError) as error:
        raise damaged("its tokenizer cannot be read") from error
