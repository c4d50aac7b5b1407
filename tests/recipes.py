"""Reproduces the training of release 0.2.0, with which the stored fixtures were made."""

from ultrastyle.config import PAPER_BLOCK_PATTERNS, SSE

RECIPE_2_SSE_BLOCK_PATTERN = r"input_blocks|output_blocks(?!\.0\.1\.)"


def patch_recipe_2(monkeypatch, sse_subject_block=False):
    """Return the training options that select recipe 2 while `monkeypatch` is active."""
    monkeypatch.setattr("ultrastyle.lora.cache_key.RECIPE_VERSION", 2)
    if not sse_subject_block:
        monkeypatch.setitem(PAPER_BLOCK_PATTERNS, SSE, RECIPE_2_SSE_BLOCK_PATTERN)
    return {"spa_style_block": True, "sse_subject_block": True, "sse_noise_offset": 0.0}
