"""The task `object-detection`. Its method gives each candidate's score, label, and corners as shares of the sides."""

from numbers import Real
from typing import Any

import numpy as np

from vkdelegate.runtime.tasks.photos import framed, read_photo
from vkdelegate.runtime.tasks.task import Task, finite
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.task_model import DetectionModel

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class Detector(Task[DetectionModel]):
    def __call__(self, inputs: Any, *, threshold: float = 0.5) -> Any:
        if not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
            raise InputError(f"threshold must be from 0 to 1, but is {threshold!r}")

        def detect(source: Any) -> list[dict[str, Any]]:
            photo = read_photo(source)
            scores, labels, corners = self.run(framed(photo, self.model.framing, self.model.smallest_side))
            boxes = (finite(corners) * np.array(photo.size * 2, np.float32)).astype(int).tolist()
            return [
                {"score": float(score), "label": self.model.labels[label], "box": dict(zip(_CORNERS, box))}
                for score, label, box in zip(finite(scores), labels, boxes)
                if score > threshold
            ]

        return self.each(inputs, detect, "Finding objects")
