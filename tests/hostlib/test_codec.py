"""The codec, through the cores and a perfect network. Tests run with both kinds of exponent."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.cores import Network, block_exponents, open_transfers
from support.sums import assert_within_bound
from switchsum.hostlib import ArgumentError
from switchsum.hostlib.protocol import kernel
from switchsum.hostlib.protocol.arrays import FlatArray
from switchsum.hostlib.protocol.codec import ALL_ZERO, AS_FLOATS, EXPONENT, Codec

seeded = settings(derandomize=True, deadline=None, max_examples=120, database=None)
seeds = st.integers(0, 2**32)


@pytest.fixture(scope="module", autouse=True, params=["each block", "each value"])
def exponents(request):
    with block_exponents() if request.param == "each block" else nullcontext():
        yield request.param


def reduce(arrays, **options):
    results = Network(len(arrays), summing=0.5).allreduce(arrays, **options)
    assert len({result.tobytes() for result in results}) == 1
    return results[0]


@seeded
@given(
    seeds,
    st.sampled_from([1, 2, 3, 7, 8]),
    st.sampled_from([("f2", -7, 3), ("f4", -38, 37), ("f4", -45, -36), ("f8", -320, 306)]),
    st.sampled_from([None, 16, 32, 64]),
    st.sampled_from(["sum", "mean"]),
    st.integers(1, 300),
)
def test_any_magnitudes_are_within_the_bound(seed, ranks, kind, precision, op, length):
    random, (dtype, low, high) = np.random.default_rng(seed), kind
    centre, spread = random.uniform(low, high), random.choice([0, 2, 80])
    powers = np.clip(centre + random.uniform(-spread, spread, (ranks, length)), low, high)
    values = random.uniform(-1, 1, (ranks, length)) * 10.0**powers * (random.random((ranks, 1)) > 0.2)
    arrays = list(values.astype(dtype))
    assert_within_bound(
        reduce(arrays, op=op, precision=precision), arrays, op=op, precision=precision, words=1
    )


@pytest.mark.parametrize("precision", [16, 32, 64])
@pytest.mark.parametrize("ranks", [1, 3, 4, 255, 256])
def test_the_edges_of_a_block_never_carry(ranks, precision):
    edge = np.nextafter(np.float32(1), np.float32(0))
    arrays = [np.array([edge, -edge, edge, edge, 0, -edge], np.float32)] * ranks
    result = Network(ranks, summing=1).allreduce(arrays, precision=precision)[0]
    assert_within_bound(result, arrays, precision=precision, words=1)
    assert result[4] == 0


@pytest.mark.parametrize("precision", [16, 32])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_the_mean_of_the_largest_floats_is_finite(dtype, precision):
    largest = np.finfo(dtype).max
    result = reduce([np.array([largest, -largest], dtype)] * 2, op="mean", precision=precision)
    assert result.tolist() == [largest, -largest]


def test_a_sum_too_large_for_its_type_is_infinite():
    assert reduce([np.array([3e38, -3e38, 1e38], "f4")] * 2).tolist() == [np.inf, -np.inf, np.float32(2e38)]


def test_one_ranks_zeros_do_not_coarsen_anothers_tiny_values():
    tiny = np.array([1e-30, -3e-31], np.float32)
    assert np.array_equal(reduce([np.zeros(2, np.float32), tiny]), tiny)


@seeded
@given(
    seeds,
    st.sampled_from(["f2", "f4", "f8"]),
    st.sampled_from([16, 32, 64]),
    st.sampled_from(["sum", "mean"]),
)
def test_nan_and_infinity_land_where_numpy_puts_them(seed, dtype, precision, op):
    random = np.random.default_rng(seed)
    values = random.integers(-64, 64, (4, 700)).astype(dtype)
    for special in (np.nan, np.inf, -np.inf, np.inf):
        values[random.integers(4), random.integers(700)] = special
    values[:2, 5] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        expected = getattr(values, op)(axis=0)
    np.testing.assert_array_equal(reduce(list(values), op=op, precision=precision), expected)


def test_floats_are_added_in_rank_order_whatever_the_order_of_arrival():
    arrays = [np.array([value, np.inf]) for value in (1e17, 1.0, -1e17, 1.0)]
    for seed in range(8):
        assert Network(4, seed, jitter_s=0.01).allreduce(arrays)[0].tolist() == [1.0, np.inf]


@seeded
@given(seeds, st.sampled_from(["i4", "i8", ">i4", ">i8"]), st.sampled_from([1, 2, 9]), st.integers(2, 200))
def test_integer_sums_equal_numpys(seed, dtype, ranks, length):
    native = np.dtype(dtype).newbyteorder("=")
    limits = np.iinfo(native)
    values = np.random.default_rng(seed).integers(
        limits.min, limits.max, (ranks, length), native, endpoint=True
    )
    values[:, :2] = limits.min, limits.max
    assert np.array_equal(reduce(list(values.astype(dtype))), values.sum(axis=0, dtype=native))


@pytest.mark.parametrize("exponents", ["each block"], indirect=True)
def test_the_exponent_scan_covers_a_long_array_in_parts():
    arrays = [np.geomspace(1e-20, 1e20, 300_001, dtype="f4") * sign for sign in (1, -0.25)]
    assert_within_bound(reduce(arrays, words=31), arrays, words=31)


@pytest.mark.skipif(kernel.LIBRARY is None, reason="the C kernel was not built")
@seeded
@given(seeds, st.sampled_from([1, 2, 3, 8]), st.sampled_from([16, 32]), st.sampled_from(["sum", "mean"]))
def test_the_c_kernel_gives_numpys_bytes(exponents, seed, ranks, precision, op):
    random = np.random.default_rng(seed)
    length = random.integers(1, 900)
    spread = random.choice([3, 3, 80])
    powers = np.clip(random.uniform(-48, 40) + random.uniform(-spread, spread, (ranks, length)), -46, 38.5)
    arrays = list((random.uniform(-1, 1, (ranks, length)) * 10.0**powers).astype("f4"))
    if seed % 4 == 0:  # Many of these fall halfway between two lanes.
        arrays = list(np.ldexp(random.integers(-(2**13), 2**13, (ranks, length)), -13).astype("f4"))
    for array in arrays:
        array[1:4] = np.array([-0.0, 0.0, random.choice([-0.0, 0.0])])[: length - 1]
    arrays[-1][-1] = random.choice([np.nan, 0, 1])

    def packets_and_result():
        network = Network(ranks)
        return network.allreduce(arrays, op=op, precision=precision, words=2)[0].tobytes(), network.log

    name = "scan" if exponents == "each block" else "scan_each"
    with mock.patch.object(kernel.LIBRARY, name, wraps=getattr(kernel.LIBRARY, name)) as scan:
        with_kernel = packets_and_result()
    assert scan.called
    with mock.patch.object(kernel, "LIBRARY", None):
        assert packets_and_result() == with_kernel


@pytest.mark.parametrize("exponents", ["each block"], indirect=True)
@pytest.mark.parametrize("in_c", [True, False])
@pytest.mark.parametrize(("precision", "near_overflow"), [(16, AS_FLOATS), (32, 128)])
def test_a_block_has_the_exponent_of_its_largest_magnitude(in_c, precision, near_overflow):
    peaks = [0.0, -0.0, 1e-45, 0.75, -1.0, 2.0**126, -(2.0**127), np.inf, -np.inf, np.nan]
    array = np.zeros((len(peaks), 256 * 8 // precision), "f4")
    array[:, 5] = peaks
    with mock.patch.object(kernel, "LIBRARY", kernel.LIBRARY if in_c else None):
        found = b"".join(Codec(FlatArray(array), 8, 1, "sum", precision).scan())
    expected = [ALL_ZERO, ALL_ZERO, -148, 0, 1, 127, near_overflow, *[AS_FLOATS] * 3]
    assert np.frombuffer(found, EXPONENT).tolist() == expected


@pytest.mark.parametrize("exponents", ["each block"], indirect=True)
@pytest.mark.parametrize("peaks", [(2.0**-129, 1.0), (2.0**126, 0.25)])
def test_two_exponents_whose_bytes_meet_as_a_special_one_are_ordinary(peaks):
    array = np.repeat(np.array(peaks, "f4"), 64)
    (transfer,) = open_transfers([array])
    assert transfer.exponents[1:3] in (b"\x80\x00", b"\x7f\xff")
    assert reduce([array, array]).tolist() == (2 * array).tolist()


def test_precision_16_halves_the_words():
    def words(precision):
        (transfer,) = open_transfers([np.ones(1 << 16, "f4")], precision=precision, words=32)
        return sum(chunk.fragments * chunk.words for chunk in transfer.codec.chunks(transfer.exponents))

    assert (words(32), words(16)) == (1024, 512)


@pytest.mark.parametrize(
    ("array", "options", "cause"),
    [
        ([1.0], {}, "not a list"),
        (np.ones(2, "c8"), {}, "cannot add complex64"),
        (np.ones(2, bool), {}, "cannot add bool"),
        (np.ma.ones(2), {}, "not a MaskedArray"),
        (np.frombuffer(bytes(8), "f4"), {}, "read-only"),
        (np.broadcast_to(np.ones(1), (4,)), {}, "broadcast view"),
        (np.ones(2), {"op": "max"}, "op is 'max'"),
        (np.ones(2), {"precision": 8}, "precision is 8"),
        (np.ones(2, "i4"), {"op": "mean"}, "mean of int32"),
        (np.ones(2, "i8"), {"precision": 16}, "precision applies to floats"),
    ],
)
def test_unusable_arguments_are_named(array, options, cause):
    with pytest.raises(ArgumentError, match=cause):
        Codec(FlatArray(array), 2, 32, options.get("op", "sum"), options.get("precision"))
