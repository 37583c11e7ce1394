"""Exports `object-detection`, for models that give a fixed set of candidates, as DETR does."""

from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch.export import Dim

from vkdelegate.backend.exporter import capture
from vkdelegate.runtime.tasks.photos import framed
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.task_model import DetectionModel
from vkdelegate.tools.checkpoints import load_checkpoint
from vkdelegate.tools.tasks.photos import Normalization, find_framing, load_image_processor, trial_photo
from vkdelegate.tools.tasks.task import Captured, TaskRequest, check_match, labels_of, run_of

_SMALLEST_SIDE = 64  # two cells of a backbone with a stride of 32


class _Candidates(torch.nn.Module):
    def __init__(self, model: Any, normalization: Normalization, count: int) -> None:
        super().__init__()
        self.model, self.normalization, self._count = model, normalization, count

    def forward(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        found, label_count = self.model(self.normalization(pixels), return_dict=True), self.model.config.num_labels
        logits, centres, sides = found.logits[0], found.pred_boxes[0, :, :2], found.pred_boxes[0, :, 2:]
        corners = torch.cat([centres - sides / 2, centres + sides / 2], 1)
        if logits.shape[1] > label_count:  # the last class is "no object", and each box has one label
            scores, labels = logits.softmax(1)[:, :-1].max(1)
            return {"scores": scores, "labels": labels, "boxes": corners}
        scores, places = logits.sigmoid().flatten().topk(self._count)
        return {"scores": scores, "labels": places % label_count, "boxes": corners[places // label_count]}


def _all_candidates(processor: Any, found: Any) -> list[Any]:
    outputs = SimpleNamespace(logits=found.logits, pred_boxes=found.pred_boxes)
    (candidates,) = processor.post_process_object_detection(outputs, -1, torch.ones(1, 2))
    return [candidates[key].numpy() for key in ("scores", "labels", "boxes")]


def capture_detector(request: TaskRequest) -> Captured:
    request.refuse_batch()
    name = request.name
    checkpoint = load_checkpoint(name, transformers.AutoModelForObjectDetection)
    model, processor = checkpoint.model, load_image_processor(name)
    if request.length:
        short, long = processor.size.get("shortest_edge"), processor.size.get("longest_edge")
        if not short or not long:
            raise ExportError(f"{name} takes photos at one size. Leave out --length")
        if request.length < _SMALLEST_SIDE:
            raise ExportError(f"--length is the short side of a photo, and must be at least {_SMALLEST_SIDE}")
        processor.size = type(processor.size)(shortest_edge=request.length, longest_edge=request.length * long // short)
    normalization = Normalization(processor)
    framing = find_framing(name, processor, normalization)
    wide, tall = (torch.from_numpy(framed(trial_photo(*shape), framing)) for shape in ((300, 400), (350, 300)))
    with torch.no_grad():
        expected = _all_candidates(processor, model(normalization(tall), return_dict=True))

    smallest = min(_SMALLEST_SIDE, framing.short_side // 2) if framing.long_side else 1
    side = Dim.DYNAMIC(min=smallest, max=framing.long_side) if framing.long_side else Dim.STATIC
    candidates = _Candidates(model, normalization, count=len(expected[0]))
    methods = {"forward": capture(candidates, (wide,), None, ({1: side, 2: side},))}
    checkpoint.check_use(methods, model)
    # On another shape than the traced one.
    check_match(name, "boxes", lambda: run_of(methods)(tall.numpy()), lambda: expected)
    return Captured(methods, DetectionModel(framing, labels_of(model.config), smallest).as_appendix())
