"""An analytic denoiser, for tests of DIC without ComfyUI."""

import torch

X, CONTENT_MEAN, STYLE_MEAN = torch.randn(
    3, 1, 4, 16, 16, generator=torch.Generator().manual_seed(0)
)


class GaussianDenoiser:
    """The optimal denoiser for data distributed as N(mean, 1). Records each call's sigma."""

    def __init__(self, mean):
        self.mean, self.sigmas = mean, []

    def __call__(self, x, sigma):
        self.sigmas.append(float(sigma))
        return self.mean.lerp(x, 1 / (1 + sigma**2))[None]
