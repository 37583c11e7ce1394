"""The grammar of timestamp tokens: each phrase stands between two, and time never runs backwards."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vkdelegate.runtime.tasks.task import Array
from vkdelegate.serialization.task_model import WindowedSpeechModel


@dataclass
class Phrase:
    """Its times are in ticks from the start of its window."""

    start: int | None
    end: int | None
    tokens: list[int]


def restrict(logits: Array, said: Sequence[int], model: WindowedSpeechModel) -> None:
    """Rule out, in place, the tokens that may not follow `said`."""
    zero = model.no_timestamps_token + 1
    logits[model.no_timestamps_token] = -np.inf
    others, times = logits[:zero], logits[zero:]
    if not said:
        others[:] = -np.inf
        if model.latest_first_tick is not None:
            times[model.latest_first_tick + 1 :] = -np.inf
        return
    latest = next(token for token in reversed(said) if token >= zero) - zero
    if said[-1] < zero:
        times[: latest + 1] = -np.inf
    elif len(said) == 1 or said[-2] >= zero:  # a phrase has begun
        times[:] = -np.inf
    else:  # one has ended, so the next begins or the answer stops
        others[: model.decoding.stop_tokens[0]] = times[:latest] = -np.inf
    # The chance of a timestamp is spread over many tokens, so they count together.
    if np.logaddexp.reduce(times) > others.max():
        others[:] = -np.inf


def split_phrases(said: Sequence[int], zero: int) -> tuple[list[Phrase], int | None]:
    """The phrases to keep. If the window's end has cut one off, also the tick from which to listen again.

    `zero` is the first timestamp token.
    """
    phrases: list[Phrase] = []
    for token in said:
        if not phrases or phrases[-1].end is not None:
            phrases.append(Phrase(None, None, []))
        if token < zero:
            phrases[-1].tokens.append(token)
        elif phrases[-1].tokens:
            phrases[-1].end = token - zero
        else:
            phrases[-1].start = token - zero
    if len(phrases) > 1 and phrases[-1].end is None and phrases[-1].start is not None:
        return phrases[:-1], phrases[-2].end
    return [phrase for phrase in phrases if phrase.tokens], None
