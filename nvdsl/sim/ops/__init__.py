"""A handler for each op, by subject. Importing a module registers its handlers."""

from nvdsl.sim.ops import (  # noqa: F401
    arith,
    asm,
    control,
    copies,
    grid,
    ids,
    llvm,
    math,
    memref,
    mma,
    remote,
    sync,
    tma,
    vector,
    warp,
    wgmma,
)
