import torch
from ultrastyle.config import SPA, SSE, TrainingConfig, build_adapter_config
from ultrastyle.training.augmentations import apply_elastic_transform, create_augmented_images

# Each pixel's value is its position, from 0 to 1.
POSITIONS = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, 256)] * 2, indexing="ij"))[None]


def augment_positions(role, **overrides):
    config = build_adapter_config(role, TrainingConfig(**overrides), 0)
    return create_augmented_images(POSITIONS[:, [0, 1, 1]].movedim(1, -1), config)


def test_the_maximum_warp_is_small_and_monotonic():
    for seed in range(10):
        warped = apply_elastic_transform(POSITIONS, 0.05, torch.Generator().manual_seed(seed))
        assert 0.01 < (warped - POSITIONS).abs().max() < 0.13
        interior = warped[0, :, 40:-40, 40:-40]
        assert (interior[0].diff(dim=0) > 0).all()
        assert (interior[1].diff(dim=1) > 0).all()


def test_aspect_jitter_stretches_both_ways_without_cropping():
    images = augment_positions(SPA)
    assert [image.shape[1:3] for image in images] == [
        (288, 224),
        (256, 256),
        (256, 256),
        (224, 288),
    ]
    assert all(image.min() < 0.02 and image.max() > 0.98 for image in images)


def test_no_images_are_created_for_sse_or_with_augmentation_disabled():
    assert augment_positions(SSE) == augment_positions(SPA, spa_aspect=0.0, spa_warp=0.0) == []
