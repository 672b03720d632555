"""The MAC array, and the blocks that turn its sums into int8 values."""

import numpy as np
import pytest
from harness import late, run_block, transfers
from numpy.testing import assert_array_equal

from convloom.hw.clamp import Clamp
from convloom.hw.config import Shape
from convloom.hw.mac_array import MacArray
from convloom.hw.max_pool import MaxPool
from convloom.hw.requantizer import Requantizer, ScaleFormat
from convloom.model.arithmetic import multiply_by_quantized, quantize_multiplier


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize(
    "shape", [Shape(1, 4, 1, 4), Shape(3, 4, 2, 1), Shape(1, 8, 8, 2), Shape(2, 4, 4, 4)], ids=repr
)
def test_mac_array_sums_tiles_back_to_back(shape, depthwise, rng):
    chunks, tiles = shape.m // shape.q, 4
    period = shape.pixels * chunks
    cycles = tiles * period
    pixels = rng.integers(-128, 128, (cycles, shape.pixels, shape.m))
    weights = rng.integers(-128, 128, (cycles, shape.m, shape.weight_lanes))
    pixels[:period], weights[:period] = -128, -128
    last = np.arange(cycles) % period == period - 1
    valid = last | (rng.random(cycles) < 0.7)
    if depthwise:
        weights[..., 2:] = 0
        products = pixels * (weights[..., 0] % 256 + 256 * weights[..., 1])[:, None]
    else:
        products = pixels[..., : shape.c] @ weights[..., : shape.c].transpose(0, 2, 1)
        products += (weights[..., 0::2] * weights[..., 1::2]).sum(axis=-1)[:, None] * (shape.c > 1)
    expected = (products * valid[:, None, None]).reshape(tiles, period, -1).sum(axis=1)

    chunk = np.arange(cycles) % chunks
    drive = {
        "step.valid": valid,
        "step.last": last,
        "depthwise": depthwise,
        "narrow": not depthwise,
        "pixels": pixels,
        "weights": weights,
    }
    drive |= {"chunk": late(chunk, period), "shift": late(chunk == chunks - 1, period)}
    record = run_block(MacArray(shape, 28), cycles + period + MacArray.latency(shape), drive, ["sums"])
    assert_array_equal(record["sums"][-cycles:].reshape(tiles, -1), expected)


def requantize(scale_bits, sum_bits, totals, ratios, rng):
    """Holds the block to the runtime, on totals that are split at random into a sum and a bias."""
    sums = rng.integers(-(2 ** (sum_bits - 1)), 2 ** (sum_bits - 1), len(totals))
    zero_points = rng.choice([-128, 127, 0, -37], len(totals))
    m, e = quantize_multiplier(ratios, scale_bits)
    scale_format = ScaleFormat(scale_bits)
    drive = {
        f"scale.{name}": values
        for name, values in scale_format.fields(totals - sums, m, e).items()
        if scale_format.layout[name].width
    }
    drive |= {"sum": sums, "zero_point": late(zero_points, Requantizer.latency - 1)}
    record = run_block(Requantizer(sum_bits, scale_format), len(totals) + Requantizer.latency, drive, ["result"])
    # The runtime wraps where a total overflows on its way up; the block must saturate.
    limit = 2 ** (31 - np.maximum(e, 0))
    expected = multiply_by_quantized(totals.clip(-limit, limit - 1), m, e) + zero_points
    assert_array_equal(record["result"][Requantizer.latency :].clip(-128, 127), expected.clip(-128, 127))


@pytest.mark.parametrize(("scale_bits", "sum_bits"), [(31, 28), (31, 32), (8, 20)])
class TestRequantizer:
    def test_any_ratio(self, scale_bits, sum_bits, rng):
        ratios = 2 ** rng.uniform(-34, 12, 800)
        totals = np.rint(rng.uniform(-270, 270, 800) / ratios + rng.integers(-1, 2, 800))
        requantize(scale_bits, sum_bits, totals.clip(-(2**31), 2**31 - 1).astype(np.int64), ratios, rng)

    def test_ties(self, scale_bits, sum_bits, rng):
        ratios = rng.choice([1, 1, 1.5, 1.25, 1.2345678, 2 - 2**-30], 900) * 2.0 ** rng.integers(-24, 0, 900)
        halves = rng.integers(-100, 100, 900) + 0.5
        requantize(
            scale_bits, sum_bits, np.rint(halves / ratios).astype(np.int64) + rng.integers(-2, 3, 900), ratios, rng
        )

    def test_saturation(self, scale_bits, sum_bits, rng):
        totals = rng.choice([-1, 1], 900) * 2 ** rng.integers(0, 32, 900) + rng.integers(-1, 2, 900)
        ratios = rng.choice([1, 1.7, 2 - 2**-30], 900) * 2.0 ** rng.integers(-26, 12, 900)
        requantize(scale_bits, sum_bits, totals.clip(-(2**31), 2**31 - 1), ratios, rng)


@pytest.mark.parametrize(("low", "high"), [(-128, 127), (-3, 90), (-128, -100), (127, 127)])
@pytest.mark.parametrize("bits", [8, 10])
def test_clamp(bits, low, high, rng):
    values = rng.permutation(2**bits) - 2 ** (bits - 1)
    record = run_block(
        Clamp(bits), len(values) + Clamp.latency, {"value": values, "low": low, "high": high}, ["result"]
    )
    assert_array_equal(record["result"][Clamp.latency :], values.clip(low, high))


@pytest.mark.parametrize("rate", [1, 0.5])
@pytest.mark.parametrize("lanes", [1, 4, 6])
def test_max_pool(lanes, rate, rng):
    cycles = 300
    words, valid = rng.integers(-128, 128, (cycles, lanes)), rng.random(cycles) < rate
    first, last, skip = rng.random((3, cycles)) < 0.3
    runs = np.split(np.flatnonzero(valid), np.flatnonzero(rng.random(valid.sum() - 1) < 0.4) + 1)
    for run in runs:
        first[run], last[run] = run == run[0], run == run[-1]
    drive = {"control.payload.first": first, "control.payload.last": last, "control.payload.skip": skip}
    drive |= {"control.valid": valid, "word": late(words, MaxPool.lead)}
    record = run_block(MaxPool(lanes), cycles + MaxPool.latency, drive, ["o.valid", "o.payload"])

    kept, moved = [run[~skip[run]] for run in runs if not skip[run[0]]], transfers(record, "o")
    assert_array_equal(moved, [run[-1] + MaxPool.latency for run in runs if not skip[run[0]]])
    assert_array_equal(record["o.payload"][moved], [words[run].max(axis=0) for run in kept])
