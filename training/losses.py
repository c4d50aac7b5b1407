"""The training losses, between a clean latent z (`target`) and its prediction ẑ (`denoised`)."""

from torch import Tensor
from torch.nn.functional import normalize, unfold

from ..ops.wasserstein import compute_sliced_wasserstein

PATCH_SIZE = 3


def x0_loss(denoised: Tensor, target: Tensor) -> Tensor:
    """L_SPA = ‖ẑ − z‖², in fp32 because it weights the noise error by σ², up to about 213."""
    return (denoised.float() - target.float()).square().mean()


def noise_loss(denoised: Tensor, target: Tensor, c_out: Tensor | float) -> Tensor:
    """L_SSE = ‖ε̂ − ε‖².

    `c_out` is the derivative of ẑ by the network output. It is σ for ε-prediction; for
    v-prediction the result is the loss on v.
    """
    return x0_loss(denoised, target) / c_out**2


def extract_patches(latent: Tensor) -> Tensor:
    return unfold(latent, PATCH_SIZE, stride=2, padding=1).mT


def get_texture_loss_weight(sigma: Tensor) -> Tensor:
    """Decay from 1 to 0 with `sigma`, because the optimal ẑ is blurry at high noise."""
    return 1 / (1 + sigma**4)


def histogram_loss(denoised: Tensor, target: Tensor, projections: Tensor) -> Tensor:
    """The feature histogram loss: the sliced Wasserstein distance between the sets of patches."""
    patches = extract_patches(denoised), extract_patches(target)
    return compute_sliced_wasserstein(*patches, projections)


def diversity_loss(denoised: Tensor, target: Tensor) -> Tensor:
    """Patch diversity regularization: the excess similarity among the patches of ẑ over z."""

    def compute_similarity(latent: Tensor) -> Tensor:
        # The mean pairwise cosine similarity equals the squared norm of the mean unit vector.
        return normalize(extract_patches(latent), dim=-1).mean(1).square().sum()

    return (compute_similarity(denoised) - compute_similarity(target)).relu()
