"""StyleID and StyleAligned: training-free methods that invert both images and mix attention."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from comfy.ldm.modules.attention import attention_pytorch
from comfy.samplers import KSAMPLER
from torch import Tensor

from ..comfyui.headless.executor import run_node
from ..comfyui.sampling.reference_attention import (
    LayerKey,
    Options,
    add_feature_recorder,
    add_reference_attention,
)
from ..sampling.inversion import run_euler_step
from .case import EvaluationCase

# Batch indices.
CONTENT, STYLE, RESULT = 0, 1, 2
# Maps x and model options to the predicted clean latent, at the current sigma.
Predictor = Callable[[Tensor, Options], Tensor]
# Predicts the result from its x and from the batch of the two inversions at that sigma.
SharedAttention = Callable[[Predictor, Options, Tensor, Tensor], Tensor]
QUERY_PRESERVATION, TEMPERATURE = 0.75, 1.5


def apply_adain(features: Tensor, reference: Tensor, dims: tuple[int, ...]) -> Tensor:
    std, mean = torch.std_mean(features, dims, keepdim=True)
    reference_std, reference_mean = torch.std_mean(reference, dims, keepdim=True)
    return (features - mean) / (std + 1e-5) * reference_std + reference_mean


def sample_from_inversions(
    case: EvaluationCase,
    model: Any,
    predict_result: SharedAttention,
    get_initial_noise: Callable[[Tensor], Tensor],
) -> Tensor:
    """Invert both images over the sampler's sigmas. `get_initial_noise` gets their ends."""

    def invert_and_generate(
        denoiser: Any, _x: Tensor, sigmas: Tensor, extra_args: Any, **_: Any
    ) -> Tensor:
        def predict_denoised(sigma: Tensor, x: Tensor, options: Options) -> Tensor:
            return denoiser(x, sigma.expand(len(x)), **extra_args | {"model_options": options})

        options, trajectory = extra_args["model_options"], [denoiser.latent_image]
        for sigma, next_sigma in pairwise(sigmas.flip(0)[1:]):
            denoised = predict_denoised(sigma, trajectory[-1], options)
            trajectory.append(run_euler_step(trajectory[-1], denoised, float(next_sigma / sigma)))
        x = get_initial_noise(trajectory[-1])[None]
        for sigma, next_sigma in pairwise(sigmas):
            denoised = predict_result(
                partial(predict_denoised, sigma), options, x, trajectory.pop()
            )
            x = run_euler_step(x, denoised, float(next_sigma / sigma))
        return x

    latents = case.content_latent, case.nodes.encode_image(case.resize_style_to_content())
    schedule = {name: case.sampler_inputs[name] for name in ("scheduler", "steps")}
    latent, _ = case.nodes.run_sampler(
        model,
        "SamplerCustom",
        cfg=1,
        sampler=KSAMPLER(invert_and_generate),
        sigmas=run_node("BasicScheduler", model=model, **schedule),
        latent_image={"samples": torch.cat([latent["samples"] for latent in latents])},
    )
    return case.nodes.decode_latent(latent).float()


def run_style_id(case: EvaluationCase) -> Tensor:
    """Chung et al., arXiv 2312.09008: reference attention with the content's queries."""
    model = case.nodes.model

    def predict_result(predict: Predictor, options: Options, x: Tensor, pair: Tensor) -> Tensor:
        def mix_queries(key: LayerKey, query: Tensor) -> Tensor:
            # `to_q` is linear, so this equals mixing its outputs.
            return TEMPERATURE * query.lerp(features[key][CONTENT], QUERY_PRESERVATION)

        recording_options, features = add_feature_recorder(options)
        predict(pair, recording_options)
        style = {key: batch[STYLE, None] for key, batch in features.items()}
        unet = model.model.diffusion_model
        return predict(x, add_reference_attention(options, unet, style, 1, mix_queries))

    return sample_from_inversions(
        case, model, predict_result, lambda noise: apply_adain(noise[CONTENT], noise[STYLE], (1, 2))
    )


def run_style_aligned(case: EvaluationCase) -> Tensor:
    """Hertz et al., arXiv 2312.02133. It has no content input, so it starts from the inversion."""

    def compute_attention(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        output = attention_pytorch(q, k, v, options["n_heads"])
        if len(q) > RESULT:
            queries, keys = (apply_adain(tensor[RESULT], tensor[STYLE], (0,)) for tensor in (q, k))
            shared = queries, torch.cat([k[STYLE], keys]), torch.cat([v[STYLE], v[RESULT]])
            output[RESULT:] = attention_pytorch(
                *(item[None] for item in shared), options["n_heads"]
            )
        return output

    def predict_result(predict: Predictor, options: Options, x: Tensor, pair: Tensor) -> Tensor:
        return predict(torch.cat([pair, x]), options)[RESULT:]

    model = case.nodes.model.clone()
    blocks = [("input", index) for index in (4, 5, 7, 8)] + [("middle", 0)]
    for block in blocks + [("output", index) for index in range(6)]:
        model.set_model_attn1_replace(compute_attention, *block)
    return sample_from_inversions(case, model, predict_result, lambda noise: noise[CONTENT])
