from dataclasses import dataclass, field, fields

from ultrastyle.config import SPA, SSE, AdapterConfig, TrainingConfig, build_adapter_config
from ultrastyle.lora.cache_key import (
    SETTING_KEYS,
    CacheKey,
    build_metadata,
    diff_metadata,
    serialize_config,
)


@dataclass(frozen=True)
class ExtendedConfig(AdapterConfig):
    new_setting: float = field(default=0.0, metadata={"key": "stored_name"})


def test_a_new_setting_is_hashed_only_when_it_differs_from_its_default():
    config = build_adapter_config(SSE, TrainingConfig(), seed=0)
    assert build_metadata(ExtendedConfig(**vars(config)), [], {}) == build_metadata(config, [], {})
    changed = ExtendedConfig(**vars(config), new_setting=0.5)
    assert serialize_config(changed) == serialize_config(config) | {"stored_name": 0.5}


def test_every_field_has_a_literal_key():
    assert len(SETTING_KEYS) == 19
    assert all(item.name in SETTING_KEYS or item.metadata["key"] for item in fields(AdapterConfig))


def test_each_option_is_stored_for_its_role_only():
    config = TrainingConfig(64, 1, 2, 3, 4, 0.5, 0.6, 0.7, 0.8, 0.9, True, 0.1, 0.2, 0.03, 4.0, 5.0)
    common = {"seed": 7, "resolution": 64, "batch_size": 3, "rank": 4}
    common |= {"convolutions": True, "curriculum": True}
    assert serialize_config(build_adapter_config(SPA, config, seed=7)) == common | {
        "role": "spa",
        "blocks": r"middle_block|output_blocks\.(?!1\.1\.)[012]",
        **{"steps": 1, "learning_rate": 0.5, "clean_loss": 1, "noise_loss": 0.7},
        **{"occlusion": 0.1, "aspect": 0.2, "warp": 0.03},
        **{"crop": None, "stroke_scale": 1, "histogram_loss": 0, "diversity_loss": 0},
    }
    assert serialize_config(build_adapter_config(SSE, config, seed=7)) == common | {
        "role": "sse",
        "blocks": r"input_blocks(?!\.8\.1\.)|output_blocks(?!\.0\.1\.)",
        "noise_offset": 0.03,
        **{"steps": 2, "learning_rate": 0.6, "clean_loss": 0, "noise_loss": 1},
        **{"occlusion": 0, "aspect": 0, "warp": 0},
        **{"crop": 0.8, "stroke_scale": 0.9, "histogram_loss": 4, "diversity_loss": 5},
    }


def test_a_change_to_or_from_an_omitted_setting_is_named_with_both_values():
    configs = [
        build_adapter_config(SSE, TrainingConfig(sse_noise_offset=value), 0)
        for value in (0.0, 0.03)
    ]
    omitted, present = (build_metadata(config, [], {}) for config in configs)
    assert "noise_offset" not in omitted.hash_inputs["settings"]
    assert diff_metadata(CacheKey(omitted, {}, {}), present) == ["noise_offset (0.03 → 0.0)"]
    assert diff_metadata(CacheKey(present, {}, {}), omitted) == ["noise_offset (0.0 → 0.03)"]
    assert diff_metadata(CacheKey(omitted, {}, {}), omitted) == []
