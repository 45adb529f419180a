"""nvdsl functions inside `jax.jit`."""

import os

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import kernels

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests share the card
jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(autouse=True)
def on_the_device(device):
    with jax.default_device(jax.devices("gpu" if device == "cuda" else "cpu")[0]):
        yield


@nv.jit(dynamic=True)
def saxpy(x, y, alpha, *, block=128):
    @nv.kernel(grid=nv.cdiv(x.shape[0], block), block=block)
    def kernel():
        i = nv.block_id.x * block + nv.thread_id.x
        if i < x.shape[0]:
            y[i] += (alpha[()] if isinstance(alpha, nv.Array) else alpha) * x[i]

    kernel()


@nv.jax_op(returns={"out": lambda x, w: jax.ShapeDtypeStruct((len(x), len(w)), x.dtype)})
def linear(x, w, out):
    kernels.gemm(x, w.T, out)


def test_a_library_kernel_between_xlas_own():
    draw = np.random.default_rng(0).integers
    x, w = (jnp.asarray(draw(-1, 2, shape), jnp.bfloat16) for shape in [(8, 32), (24, 32)])
    model = jax.jit(lambda x, w: linear(2 * x, w) + 1)
    for scale in (1, -1):
        np.testing.assert_array_equal(model(scale * x, w), 2 * scale * x @ w.T + 1)


def test_a_write_gives_a_new_value_and_spares_the_old():
    update = nv.jax_op(writes="y")(saxpy)
    x, y = jnp.arange(200.0), jnp.ones(200)
    both = jax.jit(lambda x, y: (update(x, y, 2.0, block=64), y + 0))(x, y)
    np.testing.assert_array_equal(both, [2 * x + 1, np.ones(200)])
    np.testing.assert_array_equal(update(x, y, 3.0), 3 * x + 1)
    np.testing.assert_array_equal(y, np.ones(200))


def test_loops_vmap_and_traced_numbers():
    update = nv.jax_op(writes="y")(saxpy)
    x = jnp.arange(8.0)
    looped = jax.lax.fori_loop(0, 4, lambda i, y: update(x, y, i), jnp.zeros(8))
    np.testing.assert_array_equal(looped, 6 * x)
    rows = jax.vmap(lambda y: update(x, y, 1.0))(jnp.stack([x, 2 * x]))
    np.testing.assert_array_equal(rows, [2 * x, 3 * x])


def test_xlas_buffers_are_not_copied():
    seen = []

    @nv.jax_op(writes="y")
    def noting(x, y):
        seen.append(nv.arrays.describe(x).address)
        saxpy(x, y, 1.0)

    x = jnp.arange(8.0)
    jax.jit(noting)(x, jnp.zeros(8)).block_until_ready()
    assert seen == [x.unsafe_buffer_pointer()]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_calls_take_their_turn_on_xlas_stream():
    update = nv.jax_op(writes="y")(saxpy)

    @jax.jit
    def steps(x):
        for _ in range(6):
            x = update(jnp.cumsum(x) % 7, x, 1.0) % 5
        return x

    expected = x = np.arange(1 << 21, dtype=np.float32) % 5
    for _ in range(6):
        expected = (np.cumsum(expected) % 7 + expected) % 5
    np.testing.assert_array_equal(steps(x), expected)


def test_an_undeclared_write_is_refused():
    @nv.jax_op(returns={"out": "x"})
    def careless(x, out):
        saxpy(out, x, 1.0)

    x = jnp.ones(8)
    with pytest.raises(Exception, match="careless writes to x, but JAX has not been told"):
        jax.jit(careless)(x).block_until_ready()
    np.testing.assert_array_equal(x, np.ones(8))


def test_a_gradient_is_refused():
    with pytest.raises(ValueError, match="JVP"):
        jax.grad(lambda y: nv.jax_op(writes="y")(saxpy)(y, y, 1.0).sum())(jnp.ones(8))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: nv.jax_op(), "name its outputs"),
        (lambda x: nv.jax_op(writes="z")(saxpy), "writes names 'z'"),
        (lambda x: nv.jax_op(writes="alpha")(saxpy)(x, x, 1.0), "writes names 'alpha'"),
        (lambda x: nv.jax_op(returns={"y": lambda: 3})(saxpy)(x, 1.0), "no shape and dtype"),
        (lambda x: nv.jax_op(writes="y")(saxpy)((x, x), x, 1.0), "tuple that holds arrays"),
        (lambda x: nv.jax_op(writes="y")(saxpy)(x, x, 1.0, block=x), "static_argnames"),
    ],
)
def test_mistakes(call, words):
    with pytest.raises(nv.ArgumentError, match=words):
        call(jnp.ones(8))
