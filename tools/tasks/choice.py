"""The export of each task, by the name that --task gives it."""

from collections.abc import Callable

from vkdelegate.tools.tasks.classification import capture_image_classifier, capture_text_classifier
from vkdelegate.tools.tasks.detection import capture_detector
from vkdelegate.tools.tasks.embedding import capture_embedder
from vkdelegate.tools.tasks.task import CapturedTask, TaskRequest

CAPTURES: dict[str, Callable[[TaskRequest], CapturedTask]] = {
    "sentence-embedding": capture_embedder,
    "text-classification": capture_text_classifier,
    "image-classification": capture_image_classifier,
    "object-detection": capture_detector,
}
