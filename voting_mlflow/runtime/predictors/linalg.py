"""Matrix products for inference.

BLAS sums in an order that depends on the batch size, and starts its own threads. These kernels compute bit-identical
results in every batch, and leave threading to the ensemble. The leading axis of each array indexes groups: the networks
of different folds, or tiles of stored points.
"""

import math

import numpy as np

from voting_mlflow.runtime.compute import kernel, reducing_kernel

_CACHE_LINE_BYTES = 64
_MAX_UNALIGNED_ROW_COUNT = 8


def _allocate_aligned(shape: tuple[int, ...]) -> np.ndarray:
    buffer = np.empty(math.prod(shape) + _CACHE_LINE_BYTES // 4, dtype=np.float32)
    return buffer[-buffer.ctypes.data % _CACHE_LINE_BYTES // 4 :][: math.prod(shape)].reshape(shape)


def copy_aligned(array: np.ndarray) -> np.ndarray:
    """Return a float32 copy aligned to a cache line. Unaligned vector loads cost about 20% more time."""
    copy = _allocate_aligned(array.shape)
    copy[:] = array
    return copy


def apply_affine(x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Return `x @ weights + bias`, (group_count, row_count, output_count). All arrays are float32.

    `x` is (group_count or 1, row_count, input_count), `weights` is (group_count, input_count, output_count), and `bias`
    is (group_count, output_count).
    """
    shape = len(weights), x.shape[1], weights.shape[2]
    out = _allocate_aligned(shape) if shape[1] > _MAX_UNALIGNED_ROW_COUNT else np.empty(shape, dtype=np.float32)
    _write_affine(x, weights, bias, np.empty(weights.shape[2], dtype=np.float32), out)
    return out


def sum_dot_products(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (row_count, output_count) float64 dot products, summed over groups.

    `x` is (group_count, row_count, input_count), and `weights` is (group_count, output_count, input_count).
    """
    out = np.zeros((x.shape[1], weights.shape[1]))
    _accumulate_dot_products(x, weights, out)
    return out


@kernel
def _write_affine(
    x: np.ndarray, weights: np.ndarray, bias: np.ndarray, scratch_row: np.ndarray, out: np.ndarray
) -> None:
    row_count = x.shape[1]
    input_count = weights.shape[1]
    output_count = weights.shape[2]
    for group in range(len(weights)):
        group_input = x[min(group, len(x) - 1)]
        w = weights[group]
        # Unrolled over two rows and four inputs, so that the loop is compute-bound and not memory-bound.
        for row in range(0, row_count, 2):
            a = group_input[row]
            b = group_input[min(row + 1, row_count - 1)]
            out_a = out[group, row]
            out_b = out[group, row + 1] if row + 1 < row_count else scratch_row
            for j in range(output_count):
                out_a[j] = out_b[j] = bias[group, j]
            for step in range(input_count // 4):
                k0 = np.uintp(4 * step)
                k1 = k0 + np.uintp(1)
                k2 = k0 + np.uintp(2)
                k3 = k0 + np.uintp(3)
                a0 = a[k0]
                a1 = a[k1]
                a2 = a[k2]
                a3 = a[k3]
                b0 = b[k0]
                b1 = b[k1]
                b2 = b[k2]
                b3 = b[k3]
                for j in range(output_count):
                    w0 = w[k0, j]
                    w1 = w[k1, j]
                    w2 = w[k2, j]
                    w3 = w[k3, j]
                    out_a[j] = out_a[j] + a0 * w0 + a1 * w1 + a2 * w2 + a3 * w3
                    out_b[j] = out_b[j] + b0 * w0 + b1 * w1 + b2 * w2 + b3 * w3
            for k in range(input_count - input_count % 4, input_count):
                a0 = a[k]
                b0 = b[k]
                for j in range(output_count):
                    w0 = w[np.uintp(k), j]
                    out_a[j] = out_a[j] + a0 * w0
                    out_b[j] = out_b[j] + b0 * w0


@reducing_kernel
def _accumulate_dot_products(x: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    for group in range(len(weights)):
        for row in range(x.shape[1]):
            for output in range(weights.shape[1]):
                total = np.float32(0)
                for k in range(weights.shape[2]):
                    total += x[group, row, k] * weights[group, output, k]
                out[row, output] += total
