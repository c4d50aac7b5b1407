"""Calls into ComfyUI."""
