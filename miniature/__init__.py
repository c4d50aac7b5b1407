"""A small, trained model with the architecture of SDXL, for tests and CPUs."""
