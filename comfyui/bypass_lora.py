"""Bypass-mode LoRAs (ComfyUI 0.33), which replace forward methods and patch no weight."""

import inspect
from typing import Any

INJECTION_KEY = "bypass_lora"


def convert_bypass_loras(patcher: Any) -> Any:
    """Return a patcher in which they are weight patches, so that training and hashing see them."""
    if not (injections := patcher.get_injections(INJECTION_KEY)):
        return patcher
    converted = patcher.clone()
    converted.remove_injections(INJECTION_KEY)
    for injection in injections:
        # Only this closure references the `BypassInjectionManager`.
        manager = inspect.getclosurevars(injection.inject).nonlocals["self"]
        patches: dict[float, dict[str, Any]] = {}
        for module_name, (adapter, strength) in manager.adapters.items():
            patches.setdefault(strength, {})[f"{module_name}.weight"] = adapter
        # Grouped, because each call builds the model's state dict.
        for strength, adapters in patches.items():
            converted.add_patches(adapters, strength)
    return converted
