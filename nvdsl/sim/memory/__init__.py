"""Simulated memory, and the PTX memory model that every access to it must obey.

`model.MemoryModel` is the one way in. Nothing here knows how threads are run, or words a report.
"""
