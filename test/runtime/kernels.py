"""Small kernels that the runtime's tests call."""

import nvdsl as nv


def axpy(x, y, alpha):
    @nv.kernel(grid=nv.cdiv(x.shape[0], 32), block=32)
    def kernel():
        i = nv.block_id.x * 32 + nv.thread_id.x
        if i < x.shape[0]:
            y[i] += alpha * x[i]

    kernel()


def store(out, value):
    @nv.kernel(grid=1, block=1)
    def kernel():
        out[0] = value

    kernel()
