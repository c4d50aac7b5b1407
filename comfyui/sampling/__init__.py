"""Runs DIC inside any ComfyUI sampler."""
