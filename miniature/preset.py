"""The training settings for the miniature. Importable without torch or ComfyUI."""

from ..config import TrainingConfig

MINIATURE_PRESET = TrainingConfig(
    resolution=320,
    spa_steps=600,
    sse_steps=1000,
    spa_learning_rate=3e-3,
    sse_learning_rate=3e-3,
    sse_crop=0.6,
    convolutions=True,
)
