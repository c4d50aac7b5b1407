"""Tensor operations on images, masks, colors and batches."""
