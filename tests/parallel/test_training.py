"""`attention()` under DDP and FSDP2."""

import pytest

from tests.parallel.training import trains_like_one_process

pytestmark = pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])


@pytest.mark.parametrize("recompute", [False, True], ids=["kept", "checkpointed"])
def test_data_parallel(worlds, wrapper, recompute):
    worlds[2].run(trains_like_one_process, wrapper, "cpu", "batch", recompute)


@pytest.mark.parametrize("strategy", ["ring", "all_to_all"])
def test_sequence_parallel(worlds, wrapper, strategy):
    worlds[2].run(trains_like_one_process, wrapper, "cpu", strategy)
