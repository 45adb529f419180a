"""Clusters, blocks and warps: their barriers, and the order in which they run."""
