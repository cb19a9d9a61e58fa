import pytest
import torch


@pytest.mark.any_torch
def test_the_pictures_are_the_functions_weights():
    pytest.importorskip("matplotlib")
    from tools.draw_gallery import weights

    found = weights()
    assert len(found) == 12
    assert all(torch.allclose(grid.sum(1), torch.ones(64)) for grid in found.values())
    assert torch.equal(found["sliding_window"] > 0, torch.ones(64, 64).tril().triu(-15).bool())
