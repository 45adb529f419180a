"""A handler for each op, by subject. Importing a module registers its handlers."""

from nvdsl.sim.ops import (  # noqa: F401
    arith,
    asm,
    barriers,
    control,
    copies,
    fences,
    grid,
    ids,
    llvm,
    math,
    mbarriers,
    memref,
    mma,
    remote,
    tma,
    vector,
    views,
    warp,
    warpgroup,
    wgmma,
)
