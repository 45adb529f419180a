"""Builders of low-level ops, shared by the wrappers and by the lowering pass."""
