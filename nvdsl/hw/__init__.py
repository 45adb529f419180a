"""Wrappers of Hopper's instructions, beside those in `tma`, `mbarrier`, `wgmma` and `launch`."""
