"""Simulated memory, and the checks on every access to it."""
