"""The export of each task, by the name that --task gives it."""

from collections.abc import Callable

from vkdelegate.tools.checkpoints import load_config
from vkdelegate.tools.tasks.classification import capture_image_classifier, capture_text_classifier
from vkdelegate.tools.tasks.ctc_speech import capture_ctc
from vkdelegate.tools.tasks.detection import capture_detector
from vkdelegate.tools.tasks.embedding import capture_embedder
from vkdelegate.tools.tasks.task import Captured, TaskRequest
from vkdelegate.tools.tasks.text_to_text import capture_text_to_text
from vkdelegate.tools.tasks.windowed_speech import capture_windowed


def _capture_speech(request: TaskRequest) -> Captured:
    request.refuse_batch()
    return capture_windowed(request) if load_config(request.name).is_encoder_decoder else capture_ctc(request)


CAPTURES: dict[str, Callable[[TaskRequest], Captured]] = {
    "sentence-embedding": capture_embedder,
    "text-classification": capture_text_classifier,
    "image-classification": capture_image_classifier,
    "object-detection": capture_detector,
    "text2text-generation": capture_text_to_text,
    "automatic-speech-recognition": _capture_speech,
}
