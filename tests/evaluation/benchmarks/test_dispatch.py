import pytest
import torch
from ultrastyle.config import SSE, build_adapter_config
from ultrastyle.evaluation.benchmarks import dispatch
from ultrastyle.evaluation.benchmarks.diffusers_peer import DiffusersTrainer, map_module_names
from ultrastyle.tests.devices import requires_cpu_mode
from ultrastyle.training.lora import count_lora_parameters, get_target_modules

pytestmark = [requires_cpu_mode, pytest.mark.xdist_group("dispatch")]


@pytest.fixture(scope="module")
def nodes(miniature):
    return dispatch.create_dispatch_nodes(miniature[2])


def test_views_and_allocations_are_not_counted():
    assert dispatch.count_operators(lambda: torch.empty(2, 3).T[0].add(1).neg()) == 2


def test_the_peer_has_the_same_network_and_trains_the_same_layers(nodes):
    config, unet = build_adapter_config(SSE, dispatch.CONFIG, 0), nodes.model.model.diffusion_model
    unet_config = nodes.model.model.model_config.unet_config
    peer = DiffusersTrainer(nodes.model, config, torch.randn(1, 77, 32), torch.randn(1, 16))
    names = {name for name, module in peer.unet.named_modules() if hasattr(module, "lora_A")}
    assert (
        set(map(map_module_names(unet_config).get, names))
        == get_target_modules(unet, config).keys()
    )
    expected = sum(map(torch.numel, unet.parameters()))
    expected += count_lora_parameters(unet.state_dict(), config)
    assert sum(map(torch.numel, peer.unet.parameters())) == expected
    peer.train_step(torch.randn(1, 4, 8, 8))
    assert all(weight.any() for weight in peer.parameters)


def test_a_training_step_dispatches_at_most_4500_operators(nodes):
    report = dispatch.measure_training(nodes, round_count=1)
    peer_count = report["train_operators_per_step"]["diffusers with peft"]
    assert report["train_operator_count"] <= 4500 < peer_count


def test_sampling_is_traced_per_step_and_per_pass(standard_nodes, model, sampler_inputs):
    inputs = sampler_inputs | {"node_id": "KSampler"}
    count, total, calls = dispatch.trace_sampler(standard_nodes, model, **inputs)
    assert calls == {(2, 77): inputs["steps"]}
    assert total > inputs["steps"] * count
    assert 100 < count == dispatch.trace_sampler(standard_nodes, model, **inputs | {"steps": 7})[0]


def test_one_style_costs_about_as_much_as_a_merged_lora(nodes, lora_directory):
    report = dispatch.measure_sampling(nodes)
    assert 1 <= report["sample_operator_ratio"] <= 1.1
    assert 1 <= report["sample_image_cost"] <= 1.25
