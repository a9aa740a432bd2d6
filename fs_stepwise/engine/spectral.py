"""Convolution of small images through the Fourier transform, as real matrix products.

A 5 x 5 convolution of a 14 x 14 image takes 4,900 products for each pair of channels. As a
circular convolution of length 16 it takes 23 x 23 = 529: one product for each real frequency
and three for each complex one. The result is the same up to float32 rounding.
"""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor, nn


def suits(layer: nn.Conv2d, x: Tensor) -> bool:
    """Return whether the transforms cost less than the products that they save."""
    return (
        x.device.type == "cpu"
        and layer.kernel_size in ((5, 5), (7, 7))
        and layer.padding == (layer.kernel_size[0] // 2,) * 2
        and (layer.stride, layer.dilation, layer.groups) == ((1, 1), (1, 1), 1)
        and layer.padding_mode == "zeros"
        and min(layer.in_channels, layer.out_channels) >= 16
        and all(10 <= size <= 32 for size in x.shape[2:])
    )


def transform_kernel(weight: Tensor, height: int, width: int) -> Tensor:
    """Return [frequency, input channel, output channel]."""
    outputs, inputs, size, _ = weight.shape
    rows, columns = _matrices(height, size)[1], _matrices(width, size)[1]
    return _both_axes(rows, columns, weight.permute(2, 3, 1, 0)).view(-1, inputs, outputs)


def convolve(x: Tensor, kernel: Tensor, size: int, bias: Tensor | None) -> Tensor:
    """Convolve [sample, channel, row, column] with a transformed kernel of the given size."""
    samples, channels, height, width = x.shape
    (rows, _, rows_back), (columns, _, columns_back) = _matrices(height, size), _matrices(width, size)
    spectrum = _both_axes(rows, columns, x.permute(2, 3, 0, 1)).view(-1, samples, channels)
    product = torch.bmm(spectrum, kernel).view(len(rows), len(columns), -1)
    y = _both_axes(rows_back, columns_back, product).view(height, width, samples, -1)
    y = y.permute(2, 0, 1, 3).contiguous()
    return (y if bias is None else y.add_(bias)).permute(0, 3, 1, 2)


def _both_axes(rows: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """Multiply the first axis of `values` by `rows`, and the second by `columns`."""
    across = torch.mm(rows, values.reshape(len(values), -1)).view(len(rows), values.shape[1], -1)
    return torch.bmm(columns.expand(len(rows), -1, -1), across)


@functools.cache
def _matrices(length: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return A, B and C such that the padded correlation of x with w is C (A x * B w)."""
    period = length + size // 2
    data, kernel, back = [], [], []
    for frequency in range(period // 2 + 1):
        angle = 2 * np.pi * frequency / period
        a = np.exp(-1j * angle * np.arange(length))
        b = np.exp(1j * angle * (np.arange(size) - size // 2))
        c = a.conj() / period
        if 2 * frequency % period == 0:
            data, kernel, back = [*data, a.real], [*kernel, b.real], [*back, c.real]
        else:  # Gauss's three products for one complex product, which stands for its conjugate too
            data += [a.real + a.imag, a.real, a.imag]
            kernel += [b.real, b.imag - b.real, b.real + b.imag]
            back += [2 * (c.real - c.imag), -2 * c.imag, -2 * c.real]
    with torch.inference_mode(False):  # they are cached, and training may use them later
        a, b, c = (torch.tensor(np.array(rows), dtype=torch.float32) for rows in (data, kernel, back))
        return a, b, c.t().contiguous()
