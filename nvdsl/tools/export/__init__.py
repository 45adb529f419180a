"""Exports a function as cubins with a C launcher.

`routine` spells a lowered host function in C, with `arithmetic` and the helpers in
`support.c`. `choices` does the same for what a Python wrapper decided, and `files` writes it all.
"""
