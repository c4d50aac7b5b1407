"""The sketch is invariant to the JPEG decoder, detects edits, and does not contain the image."""

import io
import random
from base64 import b64decode

import av
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter
from ultrastyle.cli.demo import DEMO_CONTENT, DEMO_STYLE
from ultrastyle.lora import sketch
from ultrastyle.lora.sketch import ImageSketch
from ultrastyle.ops.image import pil_to_tensor

SUBSAMPLINGS = ["4:4:4", "4:2:2", "4:2:0"]
pytestmark = pytest.mark.parametrize("path", [DEMO_CONTENT, DEMO_STYLE], ids=["content", "style"])


def is_same_image(first, second):
    return ImageSketch(first).matches_json(ImageSketch(second).to_json())


@pytest.mark.parametrize("size", [(96, 96), (333, 251), (640, 427), (641, 428), (1024, 768)])
def test_both_jpeg_decoders_give_the_same_sketch(path, size):
    image = Image.open(path).resize(size)
    for quality, subsampling in [(30, "4:2:0"), *((85, name) for name in SUBSAMPLINGS)]:
        image.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=subsampling)
        with av.open(io.BytesIO(file.getvalue())) as container:
            frame = next(container.decode(video=0)).to_ndarray(format="rgb24")
        images = pil_to_tensor(Image.open(file)), torch.from_numpy(frame)[None] / 255
        assert is_same_image(*images), (quality, subsampling)
        assert is_same_image(*reversed(images)), (quality, subsampling)


@pytest.mark.parametrize(("size", "count"), [((640, 427), 10), ((1024, 768), 5), ((4000, 3000), 1)])
def test_a_16_pixel_edit_of_luma_or_chroma_is_detected(path, size, count):
    # The reduced contrast keeps the edits from clipping.
    image, rng = 0.25 + 0.5 * pil_to_tensor(Image.open(path).resize(size)), random.Random(0)
    stored = ImageSketch(image).to_json()
    for ycbcr in [(24.0, 0, 0), (0, 24.0, -24.0)] * count:
        left, top = (rng.randrange(side - 16) for side in size)
        offset = torch.linalg.solve(torch.tensor(sketch.RGB_TO_YCBCR), torch.tensor(ycbcr) / 255)
        edited = image.clone()
        edited[:, top : top + 16, left : left + 16] += offset
        assert not ImageSketch(edited).matches_json(stored), (ycbcr, left, top)


def test_mild_global_edits_are_detected(path):
    image = Image.open(path)
    edits = {
        "blur": image.filter(ImageFilter.GaussianBlur(0.5)),
        "sharpness": ImageEnhance.Sharpness(image).enhance(1.5),
        "contrast": ImageEnhance.Contrast(image).enhance(1.05),
        "saturation": ImageEnhance.Color(image).enhance(1.1),
        "brightness": image.point(lambda level: level + 3),
        "mirror": image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        "crop": image.crop((0, 0, image.width - 1, image.height)),
    }
    original = pil_to_tensor(image)
    assert [name for name in edits if is_same_image(pil_to_tensor(edits[name]), original)] == []


def test_the_stored_bytes_are_uncorrelated_with_the_image(path):
    image = pil_to_tensor(Image.open(path).resize((2048, 1536)))
    codes = torch.tensor([*b64decode(ImageSketch(image).to_json()["sums"])]).view(4, -1)
    assert codes.numel() <= image[..., 0].numel() / 500
    features = sketch.compute_features(image).flatten(1)
    buckets, signs, _ = sketch.create_projection(features.shape[1])
    # The least-squares estimate of each feature, up to scale.
    estimates = signs * ((codes + 128) % 256 - 128).gather(1, buckets)
    for pair in zip(estimates.float(), features, strict=True):
        assert torch.corrcoef(torch.stack(pair))[0, 1].abs() < 0.1
