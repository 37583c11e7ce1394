"""What the file of a whole task holds beside its methods, as JSON in its appendix."""

import json
import zlib
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import Any, ClassVar

from vkdelegate.serialization.errors import InputError, damaged
from vkdelegate.serialization.payload import MAX_PAYLOAD_BYTES
from vkdelegate.serialization.pte import ProgramFile


@dataclass(frozen=True)
class Tokenization:
    tokenizer: str  # a tokenizer.json, which cuts texts to `longest`
    inputs: list[str]  # of input_ids, attention_mask and token_type_ids, those that the method takes
    longest: int
    batch: int
    pad_token: int
    shortest: int = 1  # a shorter text is padded to this


@dataclass(frozen=True)
class Framing:
    """How a photo is resized and cropped. Sizes are [height, width]."""

    resample: int  # Pillow's number for the filter
    size: list[int] | None = None  # whatever the photo's shape; otherwise its shape is kept
    short_side: int = 0
    long_side: int = 0  # a limit, which wins over `short_side`
    multiple: int = 1  # sides are rounded down to one of this
    crop: list[int] | None = None
    rounds_margin: bool = False  # half of an odd margin goes to the even number, and not down


@dataclass(frozen=True)
class Decoding:
    """The generation settings of an encoder-decoder."""

    context: int  # the most tokens of an answer, with those that open it
    new_tokens: int  # the limit where a call gives none
    start_token: int
    stop_tokens: list[int]
    shortest: int  # no stop token comes before this length
    fewest_new_tokens: int  # nor before this many new ones
    forced_first: int | None
    forced_last: list[int]  # one of them ends an answer that reaches its limit
    suppressed: list[int]
    suppressed_first: list[int]
    unrepeated_ngram: int  # no run of this many tokens comes twice; 0 allows any
    repetition_penalty: float


@dataclass(frozen=True)
class Spectrogram:
    """In samples, but for `frames`."""

    rate: int
    hop: int
    margin: int  # half of a frame
    frames: int  # of a window, which is what the encoder hears at once


@dataclass(frozen=True)
class TaskModel:
    task: ClassVar[str]  # as --task names it

    def as_appendix(self) -> dict[str, bytes]:
        return {_ENTRIES[type(self)]: zlib.compress(json.dumps(asdict(self)).encode())}


@dataclass(frozen=True)
class EmbeddingModel(TaskModel):
    task = "sentence-embedding"
    tokenization: Tokenization
    width: int
    prompts: dict[str, str]
    default_prompt: str | None  # a key of `prompts`


@dataclass(frozen=True)
class TextClassModel(TaskModel):
    task = "text-classification"
    tokenization: Tokenization
    labels: list[str]


@dataclass(frozen=True)
class ImageClassModel(TaskModel):
    task = "image-classification"
    framing: Framing
    labels: list[str]


@dataclass(frozen=True)
class DetectionModel(TaskModel):
    task = "object-detection"
    framing: Framing
    labels: list[str]
    smallest_side: int  # after resizing


@dataclass(frozen=True)
class TextToTextModel(TaskModel):
    task = "text2text-generation"
    tokenization: Tokenization
    decoding: Decoding
    tidies_spaces: bool  # before punctuation


@dataclass(frozen=True)
class WindowedSpeechModel(TaskModel):
    """An encoder-decoder that writes times as tokens, as Whisper does."""

    task = "automatic-speech-recognition"
    tokenizer: str  # a tokenizer.json
    decoding: Decoding
    spectrogram: Spectrogram
    frames_in_a_tick: int  # a tick is the step from one timestamp to the next
    no_timestamps_token: int  # the timestamps follow it
    latest_first_tick: int | None
    languages: dict[str, int]  # each by its name, and then by its code
    tasks: dict[str, int]
    language_token: int | None  # None detects it
    task_token: int | None


@dataclass(frozen=True)
class CtcSpeechModel(TaskModel):
    task = "automatic-speech-recognition"
    rate: int
    shortest: int  # these three are in samples
    longest: int
    hop: int
    letters: list[str]  # each token's text; the blank has none
    tidies_spaces: bool


_ENTRIES: dict[type[TaskModel], str] = {
    EmbeddingModel: "sentence-embedding",
    TextClassModel: "text-classification",
    ImageClassModel: "image-classification",
    DetectionModel: "object-detection",
    TextToTextModel: "text2text-generation",
    WindowedSpeechModel: "windowed-speech",
    CtcSpeechModel: "ctc-speech",
}


def _from_json(kind: Any, stored: Any) -> Any:
    if not isinstance(kind, type) or not is_dataclass(kind):
        return stored
    return kind(**{item.name: _from_json(item.type, stored[item.name]) for item in fields(kind) if item.name in stored})


def task_of(file: ProgramFile) -> str | None:
    return next((kind.task for kind, entry in _ENTRIES.items() if entry in file.appendix), None)


def read_task_model(file: ProgramFile) -> TaskModel:
    for kind, entry in _ENTRIES.items():
        if entry in file.appendix:
            try:
                stored = json.loads(zlib.decompressobj().decompress(file.appendix[entry], MAX_PAYLOAD_BYTES))
                model: TaskModel = _from_json(kind, stored)
            except (zlib.error, ValueError, KeyError, TypeError) as error:
                raise damaged("the settings of its task cannot be read") from error
            return model
    tasks = ", ".join(dict.fromkeys(kind.task for kind in _ENTRIES))
    raise InputError(
        f"{file.name} holds none of these tasks: {tasks}. Export it with --task, or use `generate` for a language model"
    )
