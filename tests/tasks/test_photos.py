"""Classification and detection against transformers, and photos as people have them."""

import io

import numpy as np
import pytest
import torch
import transformers
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_image
from task_models import BART, BERT, assert_same, exported, saved

from support import quick, report
from vkdelegate.backend import ExportError
from vkdelegate.runtime import InputError, pipeline
from vkdelegate.runtime.tasks.photos import framed, read_photo
from vkdelegate.serialization.task_model import Framing
from vkdelegate.tools.tasks.photos import Normalization, find_framing

PHOTO = Image.fromarray(load_sample_image("china.jpg"))
PHOTOS = [PHOTO, PHOTO.crop((0, 0, 201, 333)), PHOTO.resize((640, 250)), PHOTO.resize((23, 23))]
SIDES = {"shortest_edge": 96, "longest_edge": 160}


def their_pipeline(task, folder):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return transformers.pipeline(task, str(folder), image_processor=processor)


def encoded(photo, kind, **options):
    photo.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def vit():
    config = transformers.ViTConfig(image_size=32, patch_size=8, num_labels=7, initializer_range=0.2, **BERT)
    return transformers.ViTForImageClassification(config), transformers.ViTImageProcessorPil(size=32)


def timm_model():
    config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=7)
    config.pretrained_cfg = {"input_size": [3, 32, 32], "crop_pct": 0.9, "interpolation": "bicubic"}
    return (transformers.TimmWrapperForImageClassification(config),)


@pytest.mark.parametrize("make", quick([vit, timm_model], vit))
def test_photos_get_the_labels_of_transformers(make, tmp_path):
    saved(tmp_path, *make())
    PHOTO.save(tmp_path / "photo.jpg")
    theirs = their_pipeline("image-classification", tmp_path)
    with pipeline(exported(tmp_path, "image-classification")) as ours:
        assert_same(ours(PHOTOS), theirs(PHOTOS))
        assert_same(ours(tmp_path / "photo.jpg", top_k=2), theirs(str(tmp_path / "photo.jpg"), top_k=2))
        assert ours(np.array(PHOTO)) == ours(PHOTO)


def yolos():
    sizes = {"image_size": [64, 96], "num_detection_tokens": 5, "num_labels": 3, "initializer_range": 0.3}
    model = transformers.YolosForObjectDetection(transformers.YolosConfig(**sizes, **BERT))
    model.vit.embeddings.position_embeddings.data.normal_()
    return model, transformers.YolosImageProcessorPil(size=SIDES)


def detr(family="Detr"):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_indices=[1])
    sizes = {"backbone_config": backbone, "num_queries": 5, "num_labels": 3, "init_std": 0.3}
    model = getattr(transformers, f"{family}ForObjectDetection")(
        getattr(transformers, f"{family}Config")(**sizes, **BART)
    )
    return model, getattr(transformers, f"{family}ImageProcessorPil")(size=SIDES)


def conditional_detr():
    return detr("ConditionalDetr")


@pytest.mark.parametrize("make", quick([yolos, detr, conditional_detr], yolos))
def test_boxes_are_those_of_transformers_at_any_shape(make, tmp_path):
    saved(tmp_path, *make())
    theirs = their_pipeline("object-detection", tmp_path)
    with pipeline(exported(tmp_path, "object-detection")) as ours:
        found = ours(PHOTOS, threshold=0)
        assert_same(found, theirs(PHOTOS, threshold=0))
        middle = float(np.mean([item["score"] for item in found[0]]))
        assert 0 < len(ours(PHOTO, threshold=middle)) == len(theirs(PHOTO, threshold=middle)) < len(found[0])
        with pytest.raises(InputError, match="too narrow"):
            ours(PHOTO.resize((640, 20)))
    PHOTO.save(photo := tmp_path / "photo.png")
    options = "--threshold", 0, "--draw", tmp_path / "boxes.png"
    assert report("predict", tmp_path / "model.pte", photo, *options) == found[0]
    assert Image.open(tmp_path / "boxes.png").tobytes() != PHOTO.tobytes()


@pytest.mark.parametrize(
    "family",
    [
        "ViT",
        "ConvNext",
        "DeiT",
        "Bit",
        "CLIP",
        "MobileNetV2",
        "MobileViT",
        "Levit",
        "PoolFormer",
        "Detr",
        "Yolos",
        "RTDetr",
    ],
)
def test_what_a_processor_does_is_found_by_trying_it(family):
    processor = getattr(transformers, f"{family}ImageProcessorPil")()
    normalization = Normalization(processor)
    framing = find_framing(family, processor, normalization)
    for photo in PHOTOS:
        expected = processor(photo, return_tensors="pt").pixel_values
        torch.testing.assert_close(normalization(torch.from_numpy(framed(photo, framing))), expected)


def test_a_processor_that_does_more_is_refused():
    processor = transformers.DetrImageProcessorPil(size=SIDES, pad_size={"height": 160, "width": 160})
    with pytest.raises(ExportError, match="does more than resize, crop and normalize"):
        find_framing("padded", processor, Normalization(processor))


def test_photos_as_people_have_them_give_the_pixels_of_clean_ones():
    grey, palette, turned = PHOTO.convert("L"), PHOTO.quantize(), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    for source, clean in [
        (encoded(grey, "PNG"), grey),
        (encoded(Image.fromarray(np.array(grey, np.uint16) * 257), "PNG"), grey),
        (encoded(palette, "GIF"), palette),
        (encoded(PHOTO.convert("RGBA"), "PNG"), PHOTO),
        (encoded(PHOTO.convert("CMYK"), "TIFF"), PHOTO),
        (encoded(PHOTO.rotate(90, expand=True), "PNG", exif=turned), PHOTO),
        (np.array(grey), grey),
        (torch.tensor(np.array(PHOTO.convert("RGBA"))), PHOTO),
    ]:
        np.testing.assert_array_equal(read_photo(source), clean.convert("RGB"))


def test_other_inputs_get_an_error_that_names_the_cause(tmp_path):
    for source, cause in [
        (tmp_path / "none.jpg", "No such file"),
        (tmp_path, "directory"),
        (b"some text", "no such image format"),
        (encoded(PHOTO, "JPEG")[:5000], "truncated"),
        (np.zeros((3, 8, 8), np.float32), r"must be uint8 .* but is float32 \[3, 8, 8\]"),
        (np.zeros((0, 8, 3), np.uint8), "no pixels"),
        (PHOTO.convert("F"), "32-bit"),
        (7, "but got int"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_photo(source)
    with pytest.raises(InputError, match="too narrow"):
        framed(Image.new("RGB", (20_000, 1)), Framing(2, short_side=256, crop=[224, 224]))
