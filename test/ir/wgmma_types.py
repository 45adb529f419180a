# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s
"""The instruction that each pair of types selects, with A in shared memory and in registers."""

import nvdsl as nv


@nv.jit
def multiply(*, a_type, b_type):
    depth = 32 // a_type.itemsize

    @nv.kernel(grid=1, block=128)
    def kernel():
        a, b = nv.shared_tile((64, depth), a_type), nv.shared_tile((16, depth), b_type)
        product = nv.matmul_async(a, b.T)
        product += nv.Fragment.load(nv.Layout.wgmma_operand(64, depth, a_type.itemsize), a) @ b.T
        product.wait()

    kernel()


multiply(a_type=nv.e4m3, b_type=nv.e4m3)
# CHECK: m64n16k32.f32.e4m3.e4m3 $0, $2, $3, $4, 1, 1;", "=f,0,l,l,b"
# CHECK: m64n16k32.f32.e4m3.e4m3 $0, $2, $3, $4, 1, 1;", "=f,0,r,l,b" {{.*}} (vector<8xf32>, vector<4xi32>, i64, i1)

multiply(a_type=nv.e5m2, b_type=nv.e4m3)
# CHECK: m64n16k32.f32.e5m2.e4m3 {{.*}} "=f,0,l,l,b"
# CHECK: m64n16k32.f32.e5m2.e4m3 {{.*}} "=f,0,r,l,b"

multiply(a_type=nv.f32, b_type=nv.f32)
# CHECK: m64n16k8.f32.tf32.tf32 $0, $2, $3, $4, 1, 1;", "=f,0,l,l,b"
# CHECK: m64n16k8.f32.tf32.tf32 {{.*}} "=f,0,r,l,b" {{.*}} (vector<8xf32>, vector<4xi32>, i64, i1)

# Integers have no signs to flip.
multiply(a_type=nv.i8, b_type=nv.u8)
# CHECK: m64n16k32.s32.s8.u8 $0, $2, $3, $4;", "=r,0,l,l,b"
# CHECK: m64n16k32.s32.s8.u8 $0, $2, $3, $4;", "=r,0,r,l,b" {{.*}} (vector<8xi32>, vector<4xi32>, i64, i1)

# Only 16-bit types have transpose flags, and A has none in registers.
multiply(a_type=nv.bf16, b_type=nv.bf16)
# CHECK: m64n16k16.f32.bf16.bf16 $0, $2, $3, $4, 1, 1, 0, 0;", "=f,0,l,l,b"
# CHECK: m64n16k16.f32.bf16.bf16 $0, $2, $3, $4, 1, 1, 0;", "=f,0,r,l,b"
