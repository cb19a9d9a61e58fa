"""BlockSparse's constructors, against grids drawn from their definitions, and its picture."""

import pytest
import torch

from attn_dispatch import BlockSparse


def grid(picture):
    return torch.tensor([[cell == "#" for cell in row] for row in picture.split()])


DRAWN = {
    "local": (BlockSparse.local(50, 12), "##... ###.. .###. ..### ...##"),
    "diagonal": (BlockSparse.local(3, 1, radius=0), "#.. .#. ..#"),
    "huge radius": (BlockSparse.local(2, 1, radius=10**30), "## ##"),
    "causal": (BlockSparse.local(64, 16, causal=True), "#... ##.. .##. ..##"),
    "strided": (
        BlockSparse.strided(7, 1, stride=2, causal=True),
        "#...... ##..... ###.... .###... #.###.. .#.###. #.#.###",
    ),
    "fixed": (BlockSparse.fixed(6, 1, span=3), "###..# ###..# ###..# ..#### ..#### ..####"),
    "fixed with a short last span": (
        BlockSparse.fixed(5, 1, span=3),
        "###.# ###.# ###.# ..### ..###",
    ),
    "fixed with global rows": (
        BlockSparse.fixed(4, 1, span=2, global_rows=True),
        "##.# #### .### ####",
    ),
    "longformer": (BlockSparse.longformer(5, 1), "##### ###.. ####. #.### #..##"),
    "longformer by index": (
        BlockSparse.longformer(5, 1, radius=0, global_blocks=[1, -1]),
        "##..# ##### .##.# .#.## #####",
    ),
}


@pytest.mark.parametrize("name", DRAWN)
def test_pattern_is_as_drawn(name):
    sparse, picture = DRAWN[name]
    assert torch.equal(sparse.layout, grid(picture))


def test_fixed_variants_move_the_summary_from_head_to_head():
    layout = BlockSparse.fixed(8, 1, span=4, summary=2, heads=3, variants=2).layout
    assert torch.equal(layout[:, 0], grid("####..## ######.. ####..##"))


@pytest.mark.parametrize("causal", [False, True])
def test_bigbird_adds_new_blocks_to_every_row_that_has_room(causal):
    base = BlockSparse.longformer(320, 16, causal=causal).layout
    layout = BlockSparse.bigbird(320, 16, random_blocks=3, heads=2, causal=causal).layout
    room = (torch.arange(1, 21) if causal else 20) - base.sum(-1)
    assert torch.equal(layout & base, base.expand(2, -1, -1))
    assert torch.equal(layout.sum(-1), (base.sum(-1) + room.clamp(max=3)).expand(2, -1))
    assert not torch.equal(layout[0], layout[1])


def test_a_seed_draws_the_blocks_that_trained_models_had():
    drawn = BlockSparse.bigbird(64, 8, 0, 0, 1, heads=2, seed=5).layout ^ torch.eye(8).bool()
    assert drawn.nonzero()[:, 2].tolist() == [4, 6, 0, 0, 7, 6, 2, 3, 1, 5, 4, 0, 2, 7, 3, 5]


def test_bigbird_depends_on_its_seed_alone():
    state = torch.get_rng_state()
    first, again, other = (BlockSparse.bigbird(640, 16, seed=s).layout for s in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_patterns_are_real_in_a_model_built_on_meta():
    expected = BlockSparse.bigbird(64, 8).layout, BlockSparse.fixed(64, 8).layout
    with torch.device("meta"):
        found = BlockSparse.bigbird(64, 8).layout, BlockSparse.fixed(64, 8).layout
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("block", [1, 5, 16, 100])
def test_from_mask_keeps_exactly_the_blocks_that_are_touched(block):
    mask = torch.rand(2, 3, 37, 48) < 0.01
    expected = torch.zeros(2, 3, -(-37 // block), -(-48 // block), dtype=torch.bool)
    batch, head, row, column = mask.nonzero(as_tuple=True)
    expected[batch, head, row // block, column // block] = True
    assert torch.equal(BlockSparse.from_mask(mask, block).layout, expected)


def test_picture():
    assert str(BlockSparse.local(48, 16, causal=True)).splitlines() == [
        "BlockSparse(layout=(3, 3), block=16, density=0.556)",
        "# . .",
        "# # .",
        ". # #",
    ]


def test_a_large_picture_is_shrunk():
    lines = str(BlockSparse(torch.ones(2, 80, 80).tril(), 4)).splitlines()
    assert lines[2] == "# + " + " ".join("." * 38)
    assert len(lines) == 43 and "first of 2" in lines[-2] and "2 x 2 blocks" in lines[-1]


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: BlockSparse.local(0, 16), ValueError, "length must be at least 1, got 0"),
        (lambda: BlockSparse.local(64, 16.0), TypeError, "block must be an integer, got 16.0"),
        (lambda: BlockSparse.local(64, 16, -1), ValueError, "radius must be at least 0"),
        (lambda: BlockSparse.local(10**7, 1), ValueError, "over the limit.*larger block"),
        (lambda: BlockSparse.bigbird(2**15, 1, heads=64), ValueError, "over the limit"),
        (lambda: BlockSparse.strided(64, 16, 0), ValueError, "stride must be at least 1"),
        (lambda: BlockSparse.fixed(64, 4, span=2, summary=3), ValueError, "exceed span=2"),
        (lambda: BlockSparse.fixed(64, 4, variants=2), ValueError, "heads=1"),
        (lambda: BlockSparse.longformer(64, 16, 1, [4]), ValueError, "block 4.*only 4"),
        (lambda: BlockSparse.from_mask(torch.zeros(4, 4), 2), TypeError, "bool.*float32"),
        (lambda: BlockSparse.from_mask(torch.ones(4).bool(), 2), ValueError, r"shape \(4,\)"),
    ],
)
def test_bad_arguments_are_named(build, error, words):
    with pytest.raises(error, match=words):
        build()
