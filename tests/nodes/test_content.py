import pytest
import torch
from ultrastyle.errors import UltraStyleError


@pytest.fixture
def encode_content(run_node, standard_nodes):
    return lambda image: run_node(
        "UltraStyleEncodeContent", vae=standard_nodes.vae, image=image, resolution=96
    )


def test_the_outputs_sample_like_the_trainers_without_decoding(
    encode_content, standard_nodes, images, trainer_outputs, sample, style_model, unet_calls
):
    """`unet_calls` clears the cache of recolored latents."""
    image, latent = encode_content(images["content_image"])
    assert torch.equal(image, trainer_outputs.content_image)
    decodings, decoder = [], standard_nodes.vae.first_stage_model.decoder
    with decoder.register_forward_hook(lambda *_: decodings.append(None)):
        actual = sample(style_model, latent_image=latent)
    assert not decodings
    assert torch.equal(actual, sample(style_model))


def test_an_invalid_image_is_rejected_by_name(encode_content):
    with pytest.raises(UltraStyleError, match="image contains NaN"):
        encode_content(torch.full((1, 64, 64, 3), torch.nan))
