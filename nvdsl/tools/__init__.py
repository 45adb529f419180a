"""Ahead-of-time export, tuning, profiling and framework operators."""
