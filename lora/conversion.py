"""Parses LoRA state dict keys written by kohya, diffusers, peft, B-LoRA or ConsisLoRA."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from torch import Tensor

KEY_PATTERN = re.compile(
    r"(?P<module>.+?)"
    r"(?:[._]lora(?:_linear_layer)?[._](?P<matrix>down|up|A|B)(?:\.\w+)?\.weight|\.alpha)"
)
TENSOR_NAMES = {"down": "down", "A": "down", "up": "up", "B": "up", None: "alpha"}
# B-LoRA repeats "unet.".
PREFIX_PATTERN = re.compile(r"^(?:base_model\.model\.|unet\.|diffusion_model\.|lora_unet_)+")
TEXT_ENCODER_PREFIXES = ("lora_te", "text_encoder")
# Textual inversion embeddings, bundled by A1111's convention or by pivotal tuning.
EMBEDDING_PREFIXES = ("bundle_emb.", "emb_params", "clip_l", "clip_g", "string_to_")
PEFT_CONFIG_FILENAME = "adapter_config.json"
PEFT_WEIGHTS_FILENAME = "adapter_model.safetensors"


def to_kohya_key(module_name: str) -> str:
    return "lora_unet_" + module_name.replace(".", "_")


def has_module_suffix(module_name: str, suffix: str) -> bool:
    # peft also accepts a regex, but an untrusted one could backtrack exponentially.
    return f".{module_name}".endswith("." + PREFIX_PATTERN.sub("", suffix.lstrip("^")))


def matches_peft_config(ranks: dict[str, int], config: dict[str, Any]) -> bool:
    """Return whether `config` can have produced the modules and ranks in `ranks`."""
    rank_pattern, targets = config.get("rank_pattern") or {}, config.get("target_modules")
    if "r" in config and not set(ranks.values()) <= {config["r"], *rank_pattern.values()}:
        return False
    return not isinstance(targets, list) or all(
        any(has_module_suffix(name, target) for target in targets) for name in ranks
    )


def find_peft_config(path: Path) -> Path | None:
    """Return the config next to `path`, unless it belongs to a file with peft's default name."""
    config_path, default_path = map(path.with_name, (PEFT_CONFIG_FILENAME, PEFT_WEIGHTS_FILENAME))
    is_owner = path == default_path or not default_path.exists()
    return config_path if config_path.is_file() and is_owner else None


def read_peft_config(
    path: Path, header: dict[str, str], ranks: dict[str, int], is_peft_file: bool
) -> dict[str, Any]:
    """peft stores alpha in a file next to `path`; diffusers stores it in the `header`."""
    if "lora_adapter_metadata" in header:
        config = json.loads(header["lora_adapter_metadata"])
        return {key.removeprefix("unet."): value for key, value in config.items()}
    config_path = find_peft_config(path) if is_peft_file else None
    config = json.loads(config_path.read_bytes()) if config_path else {}
    return config if matches_peft_config(ranks, config) else {}


def get_peft_alpha(module_name: str, rank: int, config: dict[str, Any]) -> float:
    matches = (
        alpha
        for pattern, alpha in (config.get("alpha_pattern") or {}).items()
        if has_module_suffix(module_name, pattern)
    )
    alpha = float(next(matches, config.get("lora_alpha", rank)))
    return alpha * math.sqrt(rank) if config.get("use_rslora") else alpha


def group_tensors_by_module(state_dict: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Return each UNet module's "down", "up" and "alpha". Unrecognized keys are omitted."""
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in state_dict.items():
        if match := KEY_PATTERN.fullmatch(key):
            name = PREFIX_PATTERN.sub("", match["module"]).replace(".processor.", ".")
            name += ".0" if name.endswith(".to_out") else ""
            modules[name][TENSOR_NAMES[match["matrix"]]] = tensor
    return modules
