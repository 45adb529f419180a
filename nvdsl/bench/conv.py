"""Convolutions against cuDNN, with its tuner on and channels last."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from nvdsl import kernels
from nvdsl.bench.case import OURS, Case

BATCH = 64
_CHECKED_IMAGES = 2


class Layer(NamedTuple):
    side: int  # of the input
    channels: int
    filters: int
    window: int
    stride: int = 1


HEADLINE = Layer(56, 256, 256, 3)
# Each distinct convolution of ResNet-50, in the form that strides its 3 x 3 layers.
RESNET_50 = (
    Layer(224, 3, 64, 7, 2),
    Layer(56, 64, 64, 1),
    Layer(56, 64, 64, 3),
    Layer(56, 64, 256, 1),
    Layer(56, 256, 64, 1),
    *(
        layer
        for side, width in ((28, 128), (14, 256), (7, 512))
        for layer in (
            Layer(2 * side, 2 * width, width, 1),
            Layer(2 * side, width, width, 3, 2),
            Layer(2 * side, 2 * width, 4 * width, 1, 2),
            Layer(side, width, 4 * width, 1),
            Layer(side, 4 * width, width, 1),
            Layer(side, width, width, 3),
        )
    ),
)


def _cudnn(function: Any, x: Any, w: Any, out: Any, **geometry: int) -> Any:
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        result = function(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), **geometry)
    return result.permute(0, 2, 3, 1)


def case(
    layer: Layer,
    dtype: Any = torch.bfloat16,
    *,
    transposed: bool = False,
    target: float | None = None,
) -> Case:
    side, channels, filters, window, stride = layer
    geometry = {"stride": stride, "padding": (window - 1) // 2}
    result_side = side * stride if transposed else side // stride
    w_shape = (channels, window, window, filters)[:: -1 if not transposed else 1]
    ours: Any = kernels.conv2d_transpose if transposed else kernels.conv2d
    theirs = functional.conv_transpose2d if transposed else functional.conv2d

    def arguments() -> tuple[Any, ...]:
        shapes = (BATCH, side, side, channels), w_shape, (BATCH, result_side, result_side, filters)
        return tuple(torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes)

    def reference(x: Any, w: Any, out: Any) -> Any:
        images, weights = (each.double().permute(0, 3, 1, 2) for each in (x[:_CHECKED_IMAGES], w))
        with torch.backends.cudnn.flags(enabled=False):
            return theirs(images, weights, **geometry).permute(0, 2, 3, 1)

    kind = f"conv2d{'_transpose' * transposed} {'f32' if dtype is torch.float32 else 'bf16'}"
    return Case(
        name=f"{kind} {BATCH}x{side}x{side}x{channels}, {filters} of {window}x{window}"
        + f", stride {stride}" * (stride > 1),
        group=kind,
        work=2 * BATCH * min(side, result_side) ** 2 * window**2 * channels * filters,
        unit="TFLOP/s",
        arguments=arguments,
        contenders={
            "cuDNN": partial(_cudnn, theirs, **geometry),
            OURS: lambda x, w, out: ours(x, w, out=out, **geometry),
        },
        reference=reference,
        tolerance=1e-5 if dtype is torch.float32 else 4e-3,
        target=target,
    )


def cases() -> Iterator[Case]:
    yield case(HEADLINE, target=1.0)
    yield from map(case, RESNET_50)
    yield case(Layer(14, 256, 512, 3), torch.float32)
    yield case(Layer(16, 512, 256, 4, 2), transposed=True)
