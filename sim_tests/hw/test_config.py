"""An engine's parameters are checked when its config is made, not when its hardware is."""

from dataclasses import replace

import pytest

from support.designs import compact, small_engine

FULL = small_engine(1, 4, 2, 1)
COMPACT = compact(1024, 64).engines[0]
IMPOSSIBLE = [
    ("map_depth", 0, "map_depth must be at least 1, not 0"),
    ("weight_depth", 0, "weight_depth must be at least 1, not 0"),
    ("scale_depth", -4, "scale_depth must be at least 1, not -4"),
    ("table_depth", -1, "table_depth must be at least"),
    ("reuse_depth", -1, "reuse_depth must be at least"),
    ("lookup_depth", -256, "lookup_depth must be at least 0, not -256"),
    ("residual_depth", -256, "residual_depth must be at least 0, not -256"),
    ("sum_bits", 7, "sum_bits must be from 8 to 32, not 7"),
    ("sum_bits", 33, "sum_bits must be from 8 to 32, not 33"),
    ("index_bits", 0, "index_bits must be at least 1, not 0"),
    ("scale_bits", 16, "scale_bits must be 31 .exact. or 8, not 16"),
    ("port_bytes", 2, "port_bytes must be 4, 8 or 16, and at most M"),
    ("port_bytes", 32, "port_bytes must be 4, 8 or 16, and at most M"),
    ("soft_multipliers", -1, "soft_multipliers must be from 0 to"),
    ("soft_multipliers", 11, "soft_multipliers must be from 0 to"),
    ("ram_shapes", (), "at least one shape"),
    ("ram_shapes", ((0, 512),), "not 0 × 512"),
    ("ram_shapes", ((36, 0),), "not 36 × 0"),
    ("ram_shapes", ((36, 512), (18, 1000)), "not 18 × 1000"),
]


@pytest.mark.parametrize("config", [FULL, COMPACT], ids=["full", "compact"])
@pytest.mark.parametrize(("name", "value", "message"), IMPOSSIBLE)
def test_an_impossible_depth_or_width_is_refused(config, name, value, message):
    with pytest.raises(ValueError, match=message):
        replace(config, **{name: value})


def test_the_memory_port_is_no_wider_than_a_word():
    with pytest.raises(ValueError, match="at most M = 4, not 8"):
        replace(FULL, off_chip=True, port_bytes=8)


@pytest.mark.parametrize(("name", "value"), [("write_slots", 0), ("weight_bits", 7)])
def test_an_impossible_shape_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*, not {value}"):
        replace(FULL.shape, **{name: value})


@pytest.mark.parametrize("name", ["table_depth", "reuse_depth"])
def test_only_a_compact_engine_does_without_a_table_and_a_reuse_buffer(name):
    assert getattr(replace(COMPACT, **{name: 0}), name) == 0
    with pytest.raises(ValueError, match=f"{name} must be at least 1, not 0"):
        replace(FULL, **{name: 0})


def test_the_smallest_buffers_take_a_block_ram_each():
    depths = dict.fromkeys(("map_depth", "weight_depth", "scale_depth", "table_depth", "reuse_depth"), 1)
    config = replace(FULL, **depths, lookup_depth=0, residual_depth=0)
    assert {tiling.blocks for tiling in (config.maps, config.weights, config.scales, config.table, config.reuse)} == {1}
    assert config.lookups.blocks == config.residuals.blocks == 0
