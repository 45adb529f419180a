"""`sys.modules` as attributes, for code that `torch.compile` traces.

Given the dict itself, it would walk all of it, and fail if another thread imported meanwhile.
"""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class _Modules:
    torch: "torch" = None


imported = _Modules()
imported.__dict__ = sys.modules
