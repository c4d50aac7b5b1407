"""The layers that peft targets on the full SDXL layout, and the scale of the first update."""

import pytest
import torch
from peft.tuners.lora import LoraLayer
from ultrastyle.comfyui.training.denoiser import SDXLDenoiser
from ultrastyle.comfyui.training.unet import MemoryPolicy
from ultrastyle.config import PRESETS, SPA, SSE, TrainingConfig, build_adapter_config
from ultrastyle.evaluation.benchmarks.estimates import create_meta_sdxl
from ultrastyle.tests.assertions import restore_builtin_blocks
from ultrastyle.training.dataset import EncodedImage
from ultrastyle.training.lora import count_lora_parameters, inject_lora
from ultrastyle.training.trainer import AdapterTrainer

# The number of transformer blocks in each targeted attention block.
EXPECTED_DEPTHS = {
    SPA: {
        "middle_block.1": 10,
        "output_blocks.0.1": 10,
        "output_blocks.2.1": 10,
    },
    SSE: {
        "input_blocks.4.1": 2,
        "input_blocks.5.1": 2,
        "input_blocks.7.1": 10,
        "output_blocks.1.1": 10,
        "output_blocks.2.1": 10,
        "output_blocks.3.1": 2,
        "output_blocks.4.1": 2,
        "output_blocks.5.1": 2,
    },
}
# The style block for SPA; the layout block and the subject block for SSE.
PAPER_ONLY_DEPTHS = {
    SPA: {"output_blocks.1.1": 10},
    SSE: {"input_blocks.8.1": 10, "output_blocks.0.1": 10},
}


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("role", [SPA, SSE], ids=str)
def test_each_adapter_targets_exactly_its_layers(role, preset):
    unet, config = create_meta_sdxl(), build_adapter_config(role, PRESETS[preset], seed=0)
    depths = EXPECTED_DEPTHS[role] | (PAPER_ONLY_DEPTHS[role] if preset == "paper" else {})
    base_state_dict = unet.state_dict()
    assert sum(weight.numel() for weight in base_state_dict.values()) == 2_567_463_684
    inject_lora(unet, config)
    assert {name for name, module in unet.named_modules() if isinstance(module, LoraLayer)} == {
        f"{block}.transformer_blocks.{index}.{attention}.{projection}"
        for block, depth in depths.items()
        for index in range(depth)
        for attention in ("attn1", "attn2")
        for projection in ("to_q", "to_k", "to_v", "to_out.0")
    }
    actual = sum(weight.numel() for name, weight in unet.named_parameters() if "lora_" in name)
    assert count_lora_parameters(base_state_dict, config) == actual


def test_the_first_update_changes_a_layers_output_equally_at_ranks_16_and_64(
    model, clip, content_latent
):
    """Adam's first update of lora_up is ±learning_rate in `rank` terms of scale 1 / rank.

    ConsisLoRA has the same initialization at rank 64. An initialization that ignored the rank would
    give a ratio of 2 to 4 between the ranks, for uncorrelated and for correlated terms.
    """
    images = [EncodedImage(model.model.process_latent_in(content_latent))]

    def measure_output_changes(rank):
        config = build_adapter_config(SSE, TrainingConfig(resolution=96, rank=rank), 0)
        denoiser = SDXLDenoiser(model, clip, {config: 144}, MemoryPolicy(always_checkpoint=False))
        trainer, records = AdapterTrainer(denoiser, config, images), {}
        # peft's own forward pass calls each layer, and so its hook.
        restore_builtin_blocks(denoiser.network)
        for layer in trainer.lora.layers.values():
            layer.register_forward_hook(lambda layer, *record: records.update({layer: record}))
        trainer.train_step()
        with torch.no_grad():
            return torch.stack(
                [
                    (layer.forward(*inputs) - output).norm()
                    for layer, (inputs, output) in records.items()
                ]
            )

    ratios = measure_output_changes(64) / measure_output_changes(16)
    assert 0.8 < ratios.median() < 1.25
