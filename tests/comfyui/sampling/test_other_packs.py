"""Stand-ins for the ways in which other node packs call a model.

The pattern of Ultimate SD Upscale and FaceDetailer is in test_localization.py.
"""

import itertools

import comfy.samplers
import pytest
import torch
from comfy.controlnet import ControlNet
from comfy.ldm.modules.attention import optimized_attention
from comfy.patcher_extension import WrappersMP
from torch.nn.functional import interpolate
from ultrastyle.config import SPA, SSE
from ultrastyle.errors import UltraStyleError
from ultrastyle.tests.assertions import LEFT_HALF, assert_latents_close, assert_latents_differ

ROLE_SETS = pytest.mark.parametrize("roles", [(SSE,), (SPA, SSE)], ids=["latent", "spa"])


def select_window_items(items, options, count):
    """How IPAdapter and Advanced-ControlNet index a per-frame input."""
    window = options.get("ad_params")
    return items[window["sub_idxs"]] if window else items[:count]


class AdvancedControlNet(ControlNet):
    """Binds `get_control` to the instance, and indexes its own hints."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.sub_idxs = None
        self.get_control = self.get_windowed_control

    def get_windowed_control(self, x, sigma, cond, prompt_count, options):
        hints = self.cond_hint_original
        self.cond_hint_original = select_window_items(hints, options, len(x) // prompt_count)
        self.cond_hint = None
        try:
            return super().get_control(x, sigma, cond, prompt_count, options)
        finally:
            self.cond_hint_original = hints

    def create_copy(self):
        copied = AdvancedControlNet(load_device=self.load_device)
        copied.control_model = self.control_model
        copied.control_model_wrapped = self.control_model_wrapped
        self.copy_to(copied)
        return copied

    copy = create_copy


def apply_ipadapter(model, offsets):
    """Adds one of `offsets` per frame to a cross-attention output, for the positive prompt only."""

    def compute_attention(query, key, value, options):
        groups = options["cond_or_uncond"]
        selected = select_window_items(offsets, options, len(query) // len(groups))
        offset = torch.cat([selected * (group == 0) for group in groups]).view(-1, 1, 1)
        return optimized_attention(query, key, value, options["n_heads"]) + offset.to(query)

    model = model.clone()
    model.set_model_attn2_replace(compute_attention, "output", 5)
    return model


def apply_animatediff(model):
    """Evaluates overlapping context windows of two frames, and averages them."""

    def evaluate_windows(executor, model, conds, x, sigma, options):
        sums, counts = x.new_zeros(len(conds), *x.shape), x.new_zeros(len(x), 1, 1, 1)
        for start in range(len(x) - 1):
            window = slice(start, start + 2)
            sums[:, window] += torch.stack(
                executor(model, conds, x[window], sigma[window], options)
            )
            counts[window] += 1
        return list(sums / counts)

    model = model.clone()
    model.add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, "ADE", evaluate_windows)
    model.add_wrapper_with_key(
        WrappersMP.OUTER_SAMPLE, "ADE", lambda executor, *args, **kwargs: executor(*args, **kwargs)
    )
    return model


@pytest.fixture
def video(content_latent):
    return {"samples": torch.cat([content_latent.roll(index, 3) for index in range(3)])}


@pytest.fixture
def assert_frames_match(sample, video):
    """`get_inputs` maps a slice of the frames to the sampler's inputs."""

    def compare_frames(get_inputs):
        frames = sample(latent_image=video, batch="frames", steps=3, **get_inputs(slice(None)))
        last_frame = {"latent_image": {"samples": video["samples"][2:]}, "steps": 3}
        assert_latents_close(frames[2:], sample(**last_frame, **get_inputs(slice(2, 3))))
        assert_latents_differ(frames[2:], sample(**last_frame, **get_inputs(slice(0, 1))))

    return compare_frames


def test_each_frame_gets_its_ipadapter_image(assert_frames_match, style_model):
    offsets = torch.tensor([0.0, 1.0, 5.0])
    assert_frames_match(lambda frames: {"model": apply_ipadapter(style_model, offsets[frames])})


@pytest.mark.parametrize(
    "classes",
    [[AdvancedControlNet], [AdvancedControlNet, ControlNet], [ControlNet, AdvancedControlNet]],
    ids=["alone", "before a built-in one", "after a built-in one"],
)
def test_each_frame_gets_its_advanced_controlnet_hint(
    run_node, assert_frames_match, style_model, create_controlnet, sampler_inputs, classes
):
    network = create_controlnet(style_model.model.model_config.unet_config)
    # Far outside the image range, because the random network responds weakly.
    hints = torch.tensor([0.0, 5.0, 20.0]).view(3, 1, 1, 1).expand(3, 96, 96, 3)

    def get_inputs(frames):
        prompts = {name: sampler_inputs[name] for name in ("positive", "negative")}
        for control_class in classes:
            control = control_class(network, load_device=style_model.load_device)
            inputs = {"control_net": control, "image": hints[frames], **prompts}
            prompts = dict(zip(prompts, run_node("ControlNetApplyAdvanced", **inputs), strict=True))
        return {"model": style_model, **prompts}

    assert_frames_match(get_inputs)


@ROLE_SETS
def test_context_windows_equal_the_whole_batch(run_node, sample, load_adapters, video, roles):
    """Without a motion module, frames are independent."""
    lambda_map = run_node("UltraStyleLambdaFrames", keyframes="0: 0.2, 2: 0.8")
    inputs = {"latent_image": video, "lambda_map": lambda_map, "steps": 2}
    model = load_adapters(roles=roles)
    assert_latents_close(sample(apply_animatediff(model), **inputs), sample(model, **inputs))


def test_animatediff_with_separate_frames_is_rejected_by_name(sample, style_model, video):
    with pytest.raises(UltraStyleError, match=r"AnimateDiff.*Set batch to together"):
        sample(apply_animatediff(style_model), latent_image=video, batch="frames")


def test_animatediff_with_a_reference_is_rejected_by_name(standard_nodes, sample, images, video):
    model = apply_animatediff(standard_nodes.add_reference(images["style_image"]))
    with pytest.raises(UltraStyleError, match=r"AnimateDiff.*Replace the Reference node"):
        sample(model, latent_image=video)


@ROLE_SETS
@pytest.mark.parametrize("side", [6, 15], ids=["Euler Dy", "SMEA"])
def test_a_sampler_can_denoise_a_resized_latent(
    run_node, standard_nodes, load_adapters, sample, sampler_inputs, content_latent, roles, side
):
    def resize_latent(latent):
        return interpolate(latent, side, mode="nearest-exact")

    predictions = []

    def sample_euler(model, x, sigmas, extra_args, **_):
        for sigma, next_sigma in itertools.pairwise(sigmas):
            x = model(x, sigma[None], **extra_args).lerp(x, next_sigma / sigma)
            predictions.append(model(resize_latent(x), sigma[None], **extra_args))
        return x

    lambda_map = run_node("UltraStyleLambdaMask", mask=LEFT_HALF, background=0.5)
    model = run_node("UltraStyleDICModel", model=load_adapters(roles=roles), lambda_map=lambda_map)
    [result, _] = standard_nodes.run_sampler(
        model,
        "SamplerCustom",
        sampler=comfy.samplers.KSAMPLER(sample_euler),
        sigmas=run_node("BasicScheduler", model=model, scheduler="normal", steps=4),
        noise_seed=1,
        **{name: sampler_inputs[name] for name in ("positive", "negative", "latent_image", "cfg")},
    )
    assert_latents_close(result["samples"], sample(model, "KSampler"))
    if SPA not in roles:
        expected = model.model.process_latent_in(resize_latent(content_latent))[..., : side // 2]
        assert_latents_close(predictions[0][..., : side // 2].cpu(), expected)
