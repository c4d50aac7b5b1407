"""Builds conditioning. A trigger is appended identically in training and in sampling."""

from typing import Any, NamedTuple

import comfy.sampler_helpers
import comfy.samplers
import torch
from torch import Tensor

from ..errors import UltraStyleError
from .cache import CACHE, identify_value

Cond = dict[str, Any]
POSITIVE_TAG = "ultrastyle_positive"
TOKEN_COUNT = 77
# SDXL's vector conditioning is the pooled prompt and six sizes of 256 features.
SIZE_EMBEDDING_WIDTH = 6 * 256


class EncodedPrompt(NamedTuple):
    context: Tensor
    pooled: Tensor

    @property
    def nbytes(self) -> int:
        return self.context.nbytes + self.pooled.nbytes


def encode_prompt(model: Any, clip: Any, text: str) -> EncodedPrompt:
    """Cached, because the trainer and the loaders encode the same prompts. It is on the CPU."""
    if clip is None:
        raise UltraStyleError("clip is None. Connect the CLIP of an SDXL checkpoint.")

    def run_text_encoder() -> EncodedPrompt:
        outputs = clip.encode_from_tokens(clip.tokenize(text), return_pooled=True)
        return EncodedPrompt(*(output.cpu() for output in outputs))

    key = "prompt", identify_value([clip, clip.layer_idx, clip.patcher.patches_uuid, text])
    prompt = CACHE.get_or_compute(key, run_text_encoder)
    actual, expected = prompt.context.shape[-1], model.model.model_config.unet_config["context_dim"]
    if actual != expected:
        raise UltraStyleError(
            f"clip has embedding width {actual}; the model expects {expected}. Connect the CLIP "
            "of the same SDXL checkpoint."
        )
    return prompt


def create_null_conditioning(model: Any, x: Tensor) -> list[Cond]:
    """Return the zero embeddings that SDXL was trained with for a missing prompt."""
    config = model.model_config.unet_config
    context = torch.zeros(1, TOKEN_COUNT, config["context_dim"])
    pooled = torch.zeros(1, config["adm_in_channels"] - SIZE_EMBEDDING_WIDTH)
    conds = comfy.sampler_helpers.convert_cond([[context, {"pooled_output": pooled}]])
    return comfy.samplers.encode_model_conds(model.extra_conds, conds, x, x.device, "negative")


def concat_trigger(context: Tensor, trigger: Tensor) -> Tensor:
    """Concatenate along the tokens, like the built-in Conditioning (Concat) node."""
    return torch.cat([context, trigger.to(context).expand(len(context), -1, -1)], dim=1)


def tag_positive_conditioning(guider: Any) -> None:
    """Guiders pass conditioning on as unnamed lists in any order, so it is tagged in advance."""
    for name in ("positive", "content"):
        for cond in guider.conds.get(name, []):
            cond[POSITIVE_TAG] = True


def append_trigger(conds: list[Cond] | None, trigger: Tensor | None) -> list[Cond] | None:
    """Append `trigger` to the sampler's tagged conds, preserving areas and ControlNets."""
    if conds is None or trigger is None:
        return conds

    def extend_cond(cond: Cond) -> Cond:
        context = cond["model_conds"]["c_crossattn"]
        extended = type(context)(concat_trigger(context.cond, trigger))
        return cond | {"model_conds": cond["model_conds"] | {"c_crossattn": extended}}

    return [extend_cond(cond) if POSITIVE_TAG in cond else cond for cond in conds]
