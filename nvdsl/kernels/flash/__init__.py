"""Attention: a kernel for many queries (forward), one for few (decode), and what they share."""
