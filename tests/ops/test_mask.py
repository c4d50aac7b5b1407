import random

import pytest
import torch
from torch.nn.functional import avg_pool2d
from ultrastyle.errors import UltraStyleError
from ultrastyle.ops.image import resize_to_resolution
from ultrastyle.ops.mask import normalize_mask, remap_mask, resize_mask_to_latent


def test_values_near_white_and_black_are_mapped_exactly():
    for mask in (torch.tensor([[0.98, 0.004]]), torch.tensor([[[1.0, 0.0]]])):
        assert remap_mask(mask, white=0.75, black=0.25).tolist() == [[[[0.75, 0.25]]]]


def test_a_mask_stays_aligned_with_its_resized_image():
    rng = random.Random(0)
    for _ in range(20):
        mask = torch.zeros(rng.randint(300, 1200), rng.randint(300, 1200))
        mask[40:150, 60:200] = 1
        image = avg_pool2d(resize_to_resolution(mask[None, ..., None], 512).movedim(-1, 1), 8)
        resized = resize_mask_to_latent(normalize_mask(mask), image.shape)
        assert (resized - image[:, :1]).abs().max() < 0.25


def test_another_aspect_ratio_is_rejected_with_both_sizes():
    with pytest.raises(UltraStyleError, match=r"300×100.*1024×1024"):
        resize_mask_to_latent(torch.ones(1, 1, 100, 300), (1, 4, 128, 128))


def test_another_batch_size_is_rejected_with_both_counts():
    with pytest.raises(UltraStyleError, match="mask has 5 items for a batch of 8"):
        resize_mask_to_latent(torch.ones(5, 1, 8, 8), (8, 4, 8, 8))
