import pytest
import torch

import attn_dispatch as ad

pytestmark = pytest.mark.any_torch


def test_to_dense_counts_a_repeat_once_and_drops_padding():
    picks = torch.tensor([[[[2, 0, 2, -1], [-1, -7, 3, 2**62]]]])
    assert ad.TopK(picks, 2).to_dense(5).int().tolist() == [[[[1, 1, 0, 0, 1], [0] * 5]]]
    assert ad.TopK(picks).to_dense(0).shape == (1, 1, 2, 0)


@pytest.mark.parametrize("blocks", [(1, 1), (4, 6), (2, 8), (8, 1)])
def test_two_intersect(blocks):
    first = ad.TopK(torch.randint(-2, 12, (2, 1, 5, 9)), blocks[0])
    second = ad.TopK(torch.randint(-2, 12, (1, 3, 5, 7), dtype=torch.int32), blocks[1])
    wanted = first.to_dense(45) & second.to_dense(45)
    assert wanted.any() and torch.equal((first & second).to_dense(45), wanted)


def test_what_makes_no_sense_is_named():
    picks = torch.zeros(1, 1, 4, 2, dtype=torch.int64)
    for wrong in (picks.float(), picks.short(), picks.bool(), picks.tolist()):
        with pytest.raises(
            TypeError, match=r"int32 or int64 .*\(batch, 1 or key heads, Lq, picks\)"
        ):
            ad.TopK(wrong)
    for block, error in ((0, ValueError), (2**31, ValueError), (2.0, TypeError), (True, TypeError)):
        with pytest.raises(error, match="TopK's block must be"):
            ad.TopK(picks, block)
    with pytest.raises(ValueError, match="kv_len must not be negative"):
        ad.TopK(picks).to_dense(-1)
    with pytest.raises(ValueError, match="do not combine"):
        ad.TopK(picks) & ad.TopK(picks[:, :, :3])
