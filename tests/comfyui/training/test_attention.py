import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from ultrastyle.comfyui.training import attention
from ultrastyle.comfyui.training.attention import has_fused_attention_backward
from ultrastyle.tests.assertions import flatten_weights
from ultrastyle.tests.devices import requires_cpu_mode

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_probe_detects_a_saved_score_matrix(dtype):
    assert has_fused_attention_backward(CPU, dtype)
    with sdpa_kernel(SDPBackend.MATH):
        assert not has_fused_attention_backward(CPU, dtype)


@requires_cpu_mode
@pytest.mark.parametrize("always_checkpoint", [False, True])
def test_a_device_without_fused_attention_trains_the_same_adapters_in_chunks(
    trainer_outputs, lora_directory, train, monkeypatch, always_checkpoint
):
    query_counts, compute_attention = set(), torch.nn.functional.scaled_dot_product_attention

    def record_self_attention(query, key, *args, **kwargs):
        # The 12×12 latent of SPA has 36 tokens at its first attention level.
        if key.shape[-2] == 36:
            query_counts.add(query.shape[-2])
        return compute_attention(query, key, *args, **kwargs)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", record_self_attention)
    monkeypatch.setattr(attention, "QUERY_CHUNK_SIZE", 16)
    with sdpa_kernel(SDPBackend.MATH):
        outputs = train({"always_checkpoint": always_checkpoint})
    assert query_counts == {16, 4}
    for adapters in zip(outputs[:2], trainer_outputs[:2], strict=True):
        actual, expected = map(flatten_weights, adapters)
        # Adapter files store fp16.
        assert (actual - expected).norm() < torch.finfo(torch.float16).eps * expected.norm()
