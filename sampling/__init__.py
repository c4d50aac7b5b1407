"""DIC, the decoupled inference controller, and its λ maps. Independent of ComfyUI."""
