"""The configurations among which the rule chooses."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from nvdsl.kernels.matmul.config import Config
from nvdsl.kernels.rule import Rule

_DOWN, _ACROSS, _SQUARE = (2, 1), (1, 2), (2, 2)
_FOUR_DOWN, _FOUR_ACROSS = (4, 1), (1, 4)
_USUAL_FUNCTION = 3  # the work of an epilogue such as a bias and GELU, over that of none
_PANEL = 64  # columns of an operand that is not contiguous along K, which TMA loads at once


def _config(rows: int, columns: int, cluster: tuple[int, int] = (1, 1), split: int = 1) -> Config:
    """A long step where there is room for enough stages."""
    tile_k = 128 if rows + columns <= 160 else 64
    consumers = rows // 64 if rows <= 192 else 2
    return Config(rows, columns, tile_k, consumers, cluster=cluster, split=split)


def _widths(rows: int, *columns: int, cluster: tuple[int, int] = (1, 1)) -> list[Config]:
    return [_config(rows, each, cluster) for each in columns]


# These also come with stream-K.
_CUTTABLE = (
    *_widths(64, 8, 64, 128),
    *_widths(128, 8, 32, 112),
    _config(64, 64, _FOUR_DOWN),
    _config(64, 96, _DOWN),
    _config(64, 128, _SQUARE),
    _config(128, 96, _SQUARE),
    *_widths(128, 48, 160, 192, 224, 256, cluster=_DOWN),
    _config(192, 144, _ACROSS),
    _config(256, 160, _ACROSS),
)
_UNSWAPPED = (
    *_CUTTABLE,
    *(replace(config, stream_k=True) for config in _CUTTABLE),
    # Few rows, or a small result.
    *_widths(64, 16, 24, 48, 80, 96),
    *(_config(64, 16, split=split) for split in (2, 4, 8)),
    _config(64, 64, split=2),
    *(_config(64, columns, split=4) for columns in (32, 64, 128)),
    # The same with misaligned rows, for which only multicast makes up.
    *_widths(64, 32, 96, cluster=_FOUR_DOWN),
    *_widths(64, 32, 48, 80, cluster=_FOUR_ACROSS),
    *_widths(128, 32, 160, cluster=_FOUR_DOWN),
    *_widths(64, 64, 80, cluster=(2, 4)),
    _config(192, 64, _DOWN),
    # A few waves of tiles, so their areas lie close together.
    *_widths(128, 64, 96, 128, 176, 208),
    _config(192, 96),
    _config(128, 80, _ACROSS),
    *_widths(128, 176, 208, cluster=_DOWN),
    *_widths(192, 80, 112, 160, cluster=_ACROSS),
    _config(256, 112, _ACROSS),
    # Many waves, unless K is very long.
    *(Config(128, columns, ping_pong=True, cluster=_ACROSS) for columns in (128, 160)),
    *(Config(128, columns, ping_pong=True, cluster=_DOWN) for columns in (96, 112, 192, 208)),
)
CONFIGS = (*_UNSWAPPED, *(replace(config, swap=True) for config in _UNSWAPPED))


@cache
def rule_for(
    a_along_k: bool, b_along_k: bool, has_epilogue: bool, has_residual: bool = False
) -> Rule[Config]:
    def suits(config: Config) -> bool:
        loads_fast = (a_along_k if config.swap else b_along_k) or config.columns % _PANEL == 0
        # Narrower panels load more slowly, which only so tall a tile hides.
        loads_fast |= (config.rows, config.cluster) == (192, (1, 1))
        leaves_registers = config.accumulators <= (64 if config.consumers == 3 else 128)
        return loads_fast and (leaves_registers or not has_epilogue)

    suitable = [config for config in CONFIGS if suits(config)]
    # A residual is seldom more than added, and only ping-pong's threads must load it themselves.
    finishing = _USUAL_FUNCTION if has_epilogue and not has_residual else 1
    return Rule(suitable, finishing=finishing)
