"""The CUDA driver and one card."""
