"""Image quality evaluation: methods, baselines, ablations and reports."""
