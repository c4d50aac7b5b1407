"""LoRA training for SPA and SSE under ATS. Independent of ComfyUI."""
