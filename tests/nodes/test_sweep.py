import torch


def test_the_sweep_outputs_the_samplers_images(
    run_node, standard_nodes, sample, style_model, sampler_inputs
):
    inputs = {"model": style_model, "vae": standard_nodes.vae, **sampler_inputs}
    grid, images = run_node("UltraStyleSweep", lambda_values="0; .5,", blend="both", **inputs)
    expected = standard_nodes.decode_latent({"samples": sample(style_model, blend="paper")})
    assert len(images) == 4
    assert torch.equal(images[3:], expected)
    assert min(grid.shape[1:3]) > 2 * 96


def test_the_sweep_inverts_once_and_decodes_after_the_last_pass(
    run_node, standard_nodes, style_model, sampler_inputs, unet_calls
):
    inputs = sampler_inputs | {
        "model": style_model,
        "vae": standard_nodes.vae,
        "steps": 1,
        "cfg": 1,
    }
    counts, decoder = [], standard_nodes.vae.first_stage_model.decoder
    with decoder.register_forward_hook(lambda *_: counts.append(len(unet_calls))):
        run_node("UltraStyleSweep", lambda_values="0.3, 0.5, 0.6", **inputs)
    assert counts == [9 + 3 * 2] * 3
