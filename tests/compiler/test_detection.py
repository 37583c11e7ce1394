"""torchvision's operators for detectors."""

import pytest
import torch
from torch.export import Dim
from torchvision.ops import batched_nms, deform_conv2d, nms, roi_align

from support import check, check_export


def detections(count, extent=100):
    corners = torch.rand(count, 2) * extent
    return torch.cat([corners, corners + torch.rand(count, 2) * 30], 1), torch.rand(count)


@pytest.mark.parametrize("count", [1, 70, 2500])
def test_nms(count):
    check(lambda boxes, scores: nms(boxes, scores, 0.3), *detections(count))


def test_nms_with_ties_in_scores_and_at_the_threshold():
    """On a grid, overlaps are exactly a half or a third, boxes repeat, and some have no area."""
    corners = torch.randint(0, 4, (90, 2)).float()
    boxes, scores = torch.cat([corners, corners + torch.randint(0, 4, (90, 2))], 1), torch.randint(0, 3, (90,)).float()
    check(lambda boxes, scores: [nms(boxes, scores, threshold) for threshold in (0.5, 1 / 3)], boxes, scores)


def test_a_chain_in_which_each_box_would_suppress_the_next():
    left = torch.arange(100.0)[:, None]
    check(
        lambda boxes, scores: nms(boxes, scores, 0.5),
        left * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 4, 1]),
        -left[:, 0],
    )


def test_batched_nms_after_a_filter_that_may_keep_nothing():
    def model(boxes, scores, classes):
        is_likely = scores > 0.5
        boxes, scores, classes = boxes[is_likely], scores[is_likely], classes[is_likely]
        kept = batched_nms(boxes, scores, classes, 0.4)[:10]
        return boxes[kept], scores[kept], classes[kept]

    def inputs(count, scale=1):
        boxes, scores = detections(count, 30)
        return boxes, scores * scale, torch.randint(0, 3, (count,))

    dynamic = [{0: Dim("boxes", min=2, max=1500)}] * 3
    check_export(model, *inputs(40), dynamic=dynamic, also=[inputs(40, 0.1), inputs(2), inputs(1500, 9)])


@pytest.mark.parametrize(("ratio", "is_aligned"), [(2, False), (-1, True), (0, False)])
def test_roi_align_of_regions_inside_outside_and_empty(ratio, is_aligned):
    def model(x, regions):
        return roi_align(x, regions[regions[:, 0] < 2], (3, 2), 0.5, ratio, is_aligned)

    regions = torch.tensor([[0, 1.5, 2, 14.3, 17], [1, -9, -5, 40, 8.1], [1, 4, 4, 4, 4], [0, 30, 30, 50, 50]])
    x = torch.randn(2, 3, 9, 11)
    check(model, x, regions, also=[(x, regions + 5)])


def test_deform_conv2d():
    def model(x, offsets, mask, weight, bias):
        options = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
        return [
            deform_conv2d(x, offsets, weight, *given, **options, mask=own)
            for given, own in [([bias], mask), ([], None)]
        ]

    shapes = (2, 4, 7, 8), (2, 24, 4, 6), (2, 12, 4, 6), (6, 2, 3, 2), (6,)
    check(model, *(torch.randn(shape) * 2 for shape in shapes))
