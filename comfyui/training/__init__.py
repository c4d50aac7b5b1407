"""Trains adapters on a ComfyUI model."""
