"""The configurations among which the rule chooses."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from nvdsl.kernels.matmul.config import Config
from nvdsl.kernels.rule import Rule

_DOWN, _ACROSS, _SQUARE = (2, 1), (1, 2), (2, 2)
_USUAL_FUNCTION = 3  # the work of an epilogue such as a bias and GELU, over that of none
_PANEL = 64  # columns of an operand that is not contiguous along K, which TMA loads at once


def _config(rows: int, columns: int, cluster: tuple[int, int] = (1, 1), split: int = 1) -> Config:
    """A consumer for each 64 rows, and a long step where there is room for enough stages."""
    tile_k = 128 if rows + columns <= 160 else 64
    return Config(rows, columns, tile_k, rows // 64, False, cluster, split, stream_k=split == 1)


_UNSWAPPED = (
    # Few rows, or a small result.
    *(_config(64, columns) for columns in (8, 16, 32, 48, 64, 80, 96, 128, 160)),
    *(_config(64, 16, split=split) for split in (2, 4, 8)),
    *(_config(64, columns, split=4) for columns in (32, 64, 128)),
    _config(128, 32),
    # About one wave of tiles, so widths lie close together.
    *(_config(128, columns) for columns in (64, 96, 112, 128, 160)),
    *(_config(128, columns, _DOWN) for columns in (96, 192, 224, 256)),
    _config(64, 128, _DOWN),
    _config(192, 96),
    _config(192, 96, _ACROSS),
    _config(192, 144, _DOWN),
    # Rows that straddle lines of L2, for which only multicast makes up.
    *(_config(rows, columns, _SQUARE) for rows, columns in ((64, 128), (128, 96), (128, 128))),
    _config(64, 128, (4, 2)),
    _config(128, 160, (4, 1)),
    # Many waves.
    Config(128, 128, ping_pong=True, cluster=_ACROSS),
    Config(128, 192, ping_pong=True, cluster=_DOWN),
)
CONFIGS = (*_UNSWAPPED, *(replace(config, swap=True) for config in _UNSWAPPED))


@cache
def rule_for(a_along_k: bool, b_along_k: bool, has_epilogue: bool) -> Rule[Config]:
    def suits(config: Config) -> bool:
        loads_fast = (a_along_k if config.swap else b_along_k) or config.columns % _PANEL == 0
        # Narrower panels load more slowly, which only so tall a tile hides.
        loads_fast |= (config.rows, config.cluster) == (192, (1, 1))
        leaves_registers = config.accumulators <= (64 if config.consumers == 3 else 128)
        return loads_fast and (leaves_registers or not has_epilogue)

    suitable = [config for config in CONFIGS if suits(config)]
    return Rule(suitable, finishing=_USUAL_FUNCTION if has_epilogue else 1)


@cache
def without_stream_k(config: Config) -> Config:
    """It then needs neither scratch memory nor a second kernel."""
    return replace(config, stream_k=False)
