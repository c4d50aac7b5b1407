import json

import pytest
import torch
from safetensors.torch import save_file
from ultrastyle.lora.cache_key import CacheKey
from ultrastyle.lora.serialization import AdapterMetadata
from ultrastyle.lora.store import CheckpointDirectory, load_cached_adapter, save_adapter


def test_the_cache_detects_an_edited_peft_config(tmp_path):
    path = tmp_path / "adapter_model.safetensors"
    keys = (f"base_model.model.to_q.lora_{matrix}.weight" for matrix in "AB")
    save_file({key: torch.ones(2, 2) for key in keys}, path)
    adapters = []
    for alpha in (4, 16):
        (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": alpha}))
        adapters.append(load_cached_adapter(path))
    assert [adapter.layers["lora_unet_to_q"].alpha for adapter in adapters] == [4, 16]
    assert load_cached_adapter(path) is adapters[-1]


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("../../escape", "escape"),
        ("C:\\x", "C-x"),
        ("CON", "CON"),
        ("", "ultrastyle"),
        ("絵画", "絵画"),
        ("शैली", "शैली"),
        ("สีน้ำ", "สีน้ำ"),
        ("نقاشی\u200cها", "نقاشی\u200cها"),
        ("cafe\u0301", "caf\u00e9"),
        ("a \u2764\ufe0f b", "a-b"),
        ("x" * 300, "x" * 48),
    ],
)
def test_any_name_gives_a_portable_filename_in_the_adapter_directory(tmp_path, name, prefix):
    directory = tmp_path / "a/b"
    key = CacheKey(AdapterMetadata("spa", "", "0123456789", {}), {}, {})
    path = save_adapter(b"data", name, key, CheckpointDirectory(directory, "key"))
    assert [*directory.iterdir()] == [path] == [directory / f"{prefix}-spa-01234567.safetensors"]
