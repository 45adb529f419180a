# RUN: %PYTHON %s | filecheck %s
"""A test of each pass of the tile compiler: a kernel, and what it is after that pass."""

import os

import numpy as np

import nvdsl as nv
from nvdsl import tile


def print_after(name, **options):
    def compile_now(body):
        @nv.jit
        def program(a, b, c):
            tile.kernel(grid=1, **options)(body)(a, b, c)

        os.environ["NVDSL_PRINT_AFTER"] = name
        program.compile(*(np.empty((256, 256), np.float16) for _ in range(3)))

    return compile_now


def gemm(a, b, c):
    a_tile, b_tile = tile.shared((64, 32), a.dtype), tile.shared((32, 64), b.dtype)
    acc = tile.fragment((64, 64))
    for k in tile.pipelined(0, 256, 32, num_stages=3):
        tile.copy(a[:64, k : k + 32], a_tile)
        tile.copy(b[k : k + 32, :64], b_tile)
        acc = tile.gemm(a_tile, b_tile, acc)
    tile.copy(acc, c[:64, :64])


# CHECK-LABEL: After check
# CHECK-NOT: tensor<8x8xf16>
# CHECK: "tile.load"({{[^)]*}}) : {{.*}} -> tensor<8x16xf16>
# CHECK: "tile.copy"({{.*}}) {ordered}
# CHECK: "tile.load"({{.*}}) {ordered}
# CHECK: "tile.copy"({{.*}}) {ordered}
@print_after("check")
def check(a, b, c):
    """Ops on an array that is both read and written keep their order, and dead ones go."""
    tile.load(b[:8, :8])
    tile.copy(tile.load(a[:8, :16]), c[:8, :16])
    tile.copy(tile.load(c[:8, :32]), c[8:16, :32])


# CHECK-LABEL: After place-operands
# CHECK: [[B:%[0-9]+]] = "tile.shared"() {name = "a tile of b", number = 0 : i64, swizzle = 128
# CHECK: [[STAGED:%[0-9]+]] = "tile.shared"() {name = "an operand of f16[64, 64]"
# CHECK: [[LEFT:%[0-9]+]] = "tile.load"
# CHECK: "tile.copy"({{.*}}, [[B]])
# CHECK: "tile.gemm"([[LEFT]], [[B]])
# CHECK: "tile.copy"({{.*}}, [[STAGED]])
# CHECK: "tile.gemm"([[LEFT]], [[STAGED]])
@print_after("place-operands")
def place_operands(a, b, c):
    """B goes through shared memory: straight from an array, or from the threads."""
    left = tile.load(a[:64, :64])
    first = tile.gemm(left, tile.load(b[:64, :64]))
    tile.copy(tile.gemm(left, first.astype(a.dtype)), c[:64, :64])


# CHECK-LABEL: After schedule
# CHECK: [[RING:%[0-9]+]] = "tile.ring"() {{.*}}name = "a_tile, b_tile", stages = 3
# CHECK: scf.for
# CHECK: "tile.acquire"([[RING]])
# CHECK-COUNT-2: "tile.copy"
# CHECK: "tile.commit"([[RING]],
# CHECK: "tile.wait"([[RING]])
# CHECK: "tile.gemm"
# CHECK-NEXT: "tile.release"([[RING]])
@print_after("schedule")
def schedule(a, b, c):
    """Tiles with one last reader share a ring, and the loop still reads in order."""
    gemm(a, b, c)


# CHECK-LABEL: After choose-copies
# CHECK: "tile.copy"{{.*}}way = "TMA"
# CHECK: "tile.arrived"
# CHECK: "tile.copy"{{.*}}way = "cp.async"{{.*}}not known to be a multiple of 16 bytes
# CHECK: "tile.copy"{{.*}}way = "threads"{{.*}}it converts between f16 and f32
@print_after("choose-copies")
def choose_copies(a, b, c):
    """TMA where it can, and otherwise the reason."""
    tiles = [tile.shared((8, 64), dtype) for dtype in (a.dtype, a.dtype, nv.f32)]
    tile.copy(a[:8, :64], tiles[0])
    tile.copy(a[:8, 1:65], tiles[1])
    tile.copy(a[:8, :64], tiles[2])
    tile.copy(sum(map(tile.load, tiles)), c[:8, :64])


# CHECK-LABEL: After assign-roles
# CHECK: scf.for
# CHECK: "tile.acquire"
# CHECK-COUNT-2: "tile.copy"
# CHECK: "tile.commit"
# CHECK-NOT: "tile.gemm"
# CHECK: scf.for
# CHECK-NOT: "tile.copy"
# CHECK: "tile.wait"
# CHECK: "tile.gemm"
# CHECK: "tile.release"
@print_after("assign-roles", specialise=True)
def assign_roles(a, b, c):
    """The producer has the copies and nothing else, and the consumer has the rest."""
    gemm(a, b, c)


# CHECK-LABEL: After overlap
# CHECK: "tile.gemm"
# CHECK-NOT: "tile.gemm"
# CHECK: scf.for
# CHECK: "tile.gemm"
# CHECK-NOT: "tile.map"
# CHECK: "tile.gemm"
# CHECK: math.exp
# CHECK: scf.yield
# CHECK: "tile.gemm"
# CHECK-NOT: "tile.gemm"
@print_after("overlap", specialise=True)
def overlap(a, b, c):
    """The loop holds the next iteration's first multiply, and then this one's last."""
    left, acc = tile.load(a[:64, :64]), tile.fragment((64, 64))
    for k in tile.pipelined(0, 256, 64, overlap=True):
        first = tile.gemm(left, tile.load(a[k : k + 64, :64]))
        acc = tile.gemm(nv.exp(first).astype(a.dtype), tile.load(b[k : k + 64, :64]), acc)
    tile.copy(acc, c[:64, :64])


# CHECK-LABEL: After alternate-tiles
# CHECK: "tile.commit"
# CHECK: "tile.skip"
# CHECK-NOT: "tile.gemm"
# CHECK: "tile.take_turn"
# CHECK: "tile.wait"
# CHECK: "tile.gemm"
# CHECK: "tile.pass_turn"
# CHECK: "tile.copy"
@print_after("alternate-tiles", specialise=True, ping_pong="tiles")
def alternate_tiles(a, b, c):
    """A consumer does its own tiles in its turn, and skips the stages of the other's."""
    for m in nv.range(0, 256, 64):
        acc = tile.fragment((64, 64))
        for k in tile.pipelined(0, 256, 64):
            left, right = tile.load(a[m : m + 64, k : k + 64]), tile.load(b[k : k + 64, :64])
            acc = tile.gemm(left, right, acc)
        tile.copy(acc, c[m : m + 64, :64])


# CHECK-LABEL: After infer-layouts
# CHECK-NOT: "tile.convert"
# CHECK: "tile.gemm"{{.*}} -> tensor<64x64xf32, #tile.layout<"4j2 8i1 4i16">>
# CHECK: "tile.load"{{.*}} -> tensor<64x1xf16, #tile.layout<"4* 8i1 4i16">>
# CHECK-NOT: "tile.convert"
# CHECK: "tile.transpose"{{.*}}way = "registers"{{.*}} -> {{.*}}"4i2 8j1 4j16"
# CHECK: "tile.convert"{{.*}}way = "shared memory"{{.*}} -> {{.*}}"4j2 8i1 4i16"
# CHECK-NOT: "tile.convert"
@print_after("infer-layouts")
def infer_layouts(a, b, c):
    """What meets a product is loaded in its layout; a transposed product is converted."""
    product = tile.gemm(tile.load(a[:64, :64]), tile.load(b[:64, :64]))
    tile.copy(product + tile.load(a[:64, :1]) + product.T, c[:64, :64])


# CHECK-LABEL: After choose-stores
# CHECK: "tile.gemm"
# CHECK: "tile.copy"{{.*}}way = "TMA"
# CHECK: "tile.load"
# CHECK: "tile.copy"{{.*}}way = "threads"
@print_after("choose-stores")
def choose_stores(a, b, c):
    """A product leaves by TMA, and what lies as it was loaded leaves by threads."""
    tile.copy(tile.gemm(tile.load(a[:64, :64]), tile.load(a[64:128, :64])), c[:64, :64])
    tile.copy(tile.load(a[:64, :32]), b[:64, :32])


# CHECK-LABEL: After sink-waits
# CHECK: [[FIRST:%[0-9]+]] = "tile.gemm"
# CHECK-NOT: "tile.finish"
# CHECK: [[SECOND:%[0-9]+]] = "tile.gemm"
# CHECK: "tile.finish"() {pending = 1
# CHECK-NEXT: "tile.ready"([[FIRST]])
# CHECK: math.exp
# CHECK: "tile.finish"() {pending = 0
# CHECK-NEXT: "tile.ready"([[SECOND]])
@print_after("sink-waits")
def sink_waits(a, b, c):
    """Both multiplies start before the first is awaited, and the second runs on."""
    left, right = tile.load(a[:64, :64]), tile.load(b[:64, :64])
    first, second = tile.gemm(left, right), tile.gemm(left, right.T)
    tile.copy(nv.exp(first) + second, c[:64, :64])


# CHECK-LABEL: After assign-registers
# CHECK: nvvm.setmaxregister decrease 40
# CHECK: "tile.commit"
# CHECK: nvvm.setmaxregister increase 232
# CHECK: "tile.gemm"
@print_after("assign-registers", block=256, specialise=True)
def assign_registers(a, b, c):
    """A producer of TMA copies gives its registers to two consumers."""
    gemm(a, b, c)


# CHECK-LABEL: After allocate
# CHECK: "tile.shared"{{.*}}offset = 0 :
# CHECK: "tile.shared"{{.*}}offset = 8192 :
# CHECK: "tile.shared"{{.*}}offset = 8192 :
@print_after("allocate")
def allocate(a, b, c):
    """Tiles that are never live together lie at one place."""
    kept, first, second = (tile.shared((64, 64), a.dtype) for _ in range(3))
    tile.copy(a[:64, :64], kept)
    total = tile.fragment((64, 64))
    for k, each in enumerate((first, second)):
        tile.copy(b[64 * k : 64 * k + 64, :64], each)
        total += tile.load(kept) * tile.load(each)
    tile.copy(total, c[:64, :64])


# CHECK-LABEL: After place-barriers
# CHECK-NOT: "tile.barrier"
# CHECK: "tile.copy"
# CHECK: "tile.barrier"
# CHECK: "tile.load"
# CHECK-NOT: "tile.barrier"
# CHECK: "tile.load"
# CHECK: "tile.barrier"
# CHECK-NEXT: "tile.fill"
# CHECK-NOT: "tile.barrier"
@print_after("place-barriers")
def place_barriers(a, b, c):
    """One barrier parts a write from two reads, and one parts those from the next write."""
    staged = tile.shared((64, 64), a.dtype)
    tile.copy(tile.load(a[:64, :64]), staged)
    total = tile.load(staged[:32]) + tile.load(staged[32:])
    tile.fill(staged, 0)
    tile.copy(total, c[:32, :64])


# CHECK-LABEL: After take-turns
# CHECK: "tile.take_turn"
# CHECK-NEXT: "tile.gemm"
# CHECK-NOT: turn
# CHECK: "tile.gemm"
# CHECK-NEXT: "tile.pass_turn"
# CHECK: "tile.finish"
@print_after("take-turns", block=256, ping_pong="multiplies")
def take_turns(a, b, c):
    """One turn holds a run of multiplies, and none of the waiting for them."""
    left, right = tile.load(a[:128, :64]), tile.load(b[:64, :64])
    first, second = tile.gemm(left, right), tile.gemm(left, right.T)
    tile.copy(first * second, c[:128, :64])


# CHECK-LABEL: After expand
# CHECK-NOT: "tile.{{[a-z_]+}}"(
# CHECK: nvgpu.tma.async.load
# CHECK-NOT: "tile.{{[a-z_]+}}"(
# CHECK: wgmma.mma_async
# CHECK: nvvm.wgmma.wait.group.sync.aligned 1
# CHECK-NOT: "tile.{{[a-z_]+}}"(
# CHECK: nvgpu.tma.async.store
# CHECK-NOT: "tile.{{[a-z_]+}}"(
@print_after("expand")
def expand(a, b, c):
    """Only instructions are left."""
    gemm(a, b, c)
