"""Later passes, tiles and crops get the original content and their part of each mask."""

import gc
import weakref

import pytest
import torch
from PIL import Image
from torch.nn.functional import avg_pool2d
from ultrastyle.comfyui.headless.workspace import PACK_DIRECTORY
from ultrastyle.comfyui.sampling.history import HISTORY
from ultrastyle.config import SPA, SSE
from ultrastyle.errors import UltraStyleError
from ultrastyle.ops.image import pil_to_tensor, resize_images
from ultrastyle.tests.assertions import LEFT_HALF, assert_latents_close, assert_latents_differ

SIDE, TILE_SIDE = 192, 128
# Preserves the top left of the image.
MASK = torch.zeros(1, SIDE, SIDE)
MASK[:, :96, :112] = 1
# The top and left of each tile.
CORNERS = [(0, 0), (64, 64)]


def crop_tile(tensor, top, left, side=TILE_SIDE):
    return tensor[:, top : top + side, left : left + side]


def assert_follows_mask(result, content, mask):
    """Allows the edge of `mask`, which has the size of the tile, to be off by one latent pixel."""
    coverage = avg_pool2d(avg_pool2d(mask, 8), 3, 1, 1, count_include_pad=False)[0]
    is_preserved = ((result - content).abs().amax(1) < 0.02 * content.std())[0]
    assert is_preserved[coverage == 1].all()
    assert not is_preserved[coverage == 0].any()


@pytest.fixture(scope="module")
def image():
    """Not the image of `trainer_outputs`, which the pack would recognize."""
    with Image.open(PACK_DIRECTORY / "examples/pictures/portrait.jpg") as file:
        return resize_images(pil_to_tensor(file), (SIDE, SIDE))


@pytest.fixture
def sample_tile(run_node, sample, style_model):
    """Calls the model like Ultimate SD Upscale and FaceDetailer: a KSampler per encoded crop."""

    def run_ksampler(tile, model=style_model, denoise=0.5, **inputs):
        model = run_node("UltraStyleDICModel", model=model, **inputs)
        return sample(model, "KSampler", latent_image=tile, denoise=denoise, steps=2, cfg=1.0)

    return run_ksampler


@pytest.mark.parametrize("denoise", [0.5, 1.0])
@pytest.mark.parametrize("corner", CORNERS)
def test_a_tile_gets_its_part_of_lambda_and_of_the_content_latent(
    run_node, standard_nodes, sample_tile, image, corner, denoise
):
    whole, tile = map(standard_nodes.encode_image, (image, crop_tile(image, *corner)))
    lambda_map = run_node("UltraStyleLambdaMask", mask=MASK)
    inputs = {"lambda_map": lambda_map, "content_latent": whole, "vae": standard_nodes.vae}
    top, left = (offset // 8 for offset in corner)
    expected = whole["samples"][..., top : top + 16, left : left + 16]
    result = sample_tile(tile, denoise=denoise, **inputs)
    assert_follows_mask(result, expected, crop_tile(MASK, *corner))


def test_a_batch_of_tiles_gets_its_parts_of_a_style_mask(
    standard_nodes, sample_tile, load_adapters, image
):
    whole = standard_nodes.encode_image(image)
    tiles = [standard_nodes.encode_image(crop_tile(image, *corner)) for corner in CORNERS]
    batch = {"samples": torch.cat([tile["samples"] for tile in tiles])}
    model = load_adapters(roles=[SSE], mask=1 - MASK)
    results = sample_tile(batch, model, lambda_value=0, content_latent=whole)
    for result, (top, left) in zip(results.split(1), CORNERS, strict=True):
        expected = whole["samples"][..., top // 8 : top // 8 + 16, left // 8 : left // 8 + 16]
        assert_follows_mask(result, expected, crop_tile(MASK, top, left))


def test_a_tile_is_located_in_the_painters_image(run_node, standard_nodes, sample_tile, image):
    lambda_map = run_node("UltraStyleLambdaPaint", image=image, mask=MASK, background=0)
    tile = standard_nodes.encode_image(crop_tile(image, 64, 64))
    result = sample_tile(tile, lambda_map=lambda_map)
    assert_follows_mask(result, tile["samples"], crop_tile(MASK, 64, 64))


def test_a_tile_of_the_trainers_image_is_not_redrawn_by_spa(
    standard_nodes, train, lora_directory, sample_tile, load_adapters, image
):
    overrides = {"resolution": SIDE, "spa_steps": 1}
    outputs = train(overrides, content_image=image, style_image=None)
    model = standard_nodes.load_adapters({SPA: outputs.spa}, load_adapters(roles=[SSE]))
    tile = standard_nodes.encode_image(crop_tile(image, 64, 64))
    assert_latents_close(sample_tile(tile, model, lambda_value=1), tile["samples"])


def test_an_enlarged_crop_of_a_result_gets_its_part_of_the_original(
    run_node, standard_nodes, sample, sample_tile, style_model, image
):
    def encode_crop(pixels):
        crop = crop_tile(pixels, 50, 60, side=110)
        return standard_nodes.encode_image(resize_images(crop, (160, 160)))

    lambda_map = run_node("UltraStyleLambdaMask", mask=MASK, background=0.4)
    inputs = {"latent_image": standard_nodes.encode_image(image), "lambda_map": lambda_map}
    first_pass = standard_nodes.decode_latent({"samples": sample(style_model, **inputs)})
    tile = encode_crop(first_pass)
    with pytest.raises(UltraStyleError, match="Connect the checkpoint's VAE to vae"):
        sample_tile(tile, lambda_map=lambda_map)
    result, original = (
        sample_tile(tile, vae=standard_nodes.vae, **blend)
        for blend in ({"lambda_map": lambda_map}, {"lambda_value": 1})
    )
    mask = resize_images(crop_tile(MASK, 50, 60, side=110)[..., None], (160, 160))[..., 0]
    assert_follows_mask(result, original, mask.round())
    pixels = standard_nodes.decode_latent({"samples": original})
    expected = resize_images(crop_tile(image, 50, 60, side=110), (160, 160))
    assert (pixels - expected).abs().mean() < 8 / 255


def test_a_tile_that_cannot_be_located_is_rejected_before_sampling(
    run_node, standard_nodes, model, sample_tile, image, images
):
    lambda_map = run_node("UltraStyleLambdaMask", mask=MASK)
    tile = standard_nodes.encode_image(crop_tile(image, 64, 64))
    unrelated = standard_nodes.encode_image(resize_images(images["style_image"], (96, 96)))
    sample_tile(tile)
    with model.model.diffusion_model.register_forward_hook(lambda *_: pytest.fail("It sampled.")):
        with pytest.raises(UltraStyleError, match=r"may be a tile.*content_latent"):
            sample_tile(tile, lambda_map=lambda_map)
        with pytest.raises(UltraStyleError, match="cannot be located in content_latent"):
            sample_tile(tile, content_latent=unrelated)


def test_a_mask_that_was_made_for_a_crop_covers_the_crop(
    run_node, standard_nodes, sample, sample_tile, style_model, image
):
    sample(style_model, latent_image=standard_nodes.encode_image(image), steps=1)
    crop, mask = standard_nodes.encode_image(crop_tile(image, 64, 64)), crop_tile(MASK, 32, 64)
    lambda_map = run_node("UltraStyleLambdaMask", mask=mask)
    assert_follows_mask(sample_tile(crop, lambda_map=lambda_map), crop["samples"], mask)


def test_a_video_with_its_mask_may_start_on_a_crop_of_a_result(
    run_node, standard_nodes, sample, style_model, image
):
    sample(style_model, latent_image=standard_nodes.encode_image(image), steps=1)
    crop = standard_nodes.encode_image(crop_tile(image, 64, 64))["samples"]
    video, mask = torch.cat([crop, crop.flip(2)]), crop_tile(MASK, 32, 64)
    lambda_map = run_node("UltraStyleLambdaMask", mask=mask)
    result = sample(style_model, latent_image={"samples": video}, lambda_map=lambda_map, steps=1)
    assert_follows_mask(result[1:], video[1:], mask)


@pytest.mark.parametrize("has_content_latent", [True, False])
@pytest.mark.parametrize("node_id", ["UltraStyleDICSampler", "UltraStyleDICModel"])
def test_a_larger_second_pass_has_the_content_encoded_at_its_size(
    run_node,
    standard_nodes,
    sample,
    sample_tile,
    style_model,
    trainer_outputs,
    images,
    node_id,
    has_content_latent,
):
    first_pass = {"samples": sample(style_model)}
    upscaled = run_node("LatentUpscaleBy", samples=first_pass, scale_by=1.5)
    inputs = {"lambda_map": run_node("UltraStyleLambdaMask", mask=LEFT_HALF), "denoise": 0.5}
    inputs |= {"content_latent": trainer_outputs.latent} if has_content_latent else {}
    if node_id == "UltraStyleDICModel":
        result = sample_tile(upscaled, **inputs)
    else:
        result = sample(style_model, latent_image=upscaled, **inputs)
    expected = standard_nodes.encode_image(resize_images(images["content_image"], (144, 144)))
    assert_latents_close(result[..., :9], expected["samples"][..., :9])
    assert_latents_differ(result[..., 9:], expected["samples"][..., 9:])


def test_a_second_pass_returns_to_the_original_only_if_it_continues_the_first(
    sample, style_model, content_latent
):
    first_pass = {"samples": sample(style_model)}
    inputs = {"latent_image": first_pass, "lambda_value": 1}
    assert_latents_close(sample(style_model, denoise=0.5, **inputs), content_latent)
    for overrides in ({"denoise": 1.0}, {"denoise": 0.5, "content_latent": first_pass}):
        assert_latents_close(sample(style_model, **inputs, **overrides), first_pass["samples"])


def test_a_retouched_content_is_not_replaced_by_the_previous_one(
    sample, style_model, content_latent
):
    sample(style_model, lambda_value=0.9)
    retouched = content_latent.clone()
    retouched[..., 4:6, 4:6] = retouched[..., :2, :2]
    inputs = {"latent_image": {"samples": retouched}, "lambda_value": 1, "denoise": 0.5}
    assert_latents_close(sample(style_model, **inputs), retouched)


def test_the_history_retains_no_input_image(train, lora_directory, sample, style_model, images):
    image = images["content_image"].clone()
    latent = train({"spa_steps": 1}, content_image=image, style_image=None).latent
    sample(style_model, latent_image=latent, steps=1)
    reference = weakref.ref(image)
    del image, latent
    gc.collect()
    assert HISTORY.passes
    assert reference() is None
