"""Whatever one rank gets wrong, every rank raises, and the group goes on working."""

import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import attn_dispatch as ad
from attn_dispatch import parallel
from attn_dispatch.parallel import agreement
from tests.problems import qkv


def tensors(shape=(1, 4, 8, 8), **options):
    return dict(zip(("query", "key", "value"), qkv(shape, **options), strict=True))


DEPARTURES = {
    "heads": (
        tensors((1, 2, 8, 8)),
        r"query is .*4, length, 8.* \[0, 2\], but .*2, length.* \[1\]",
    ),
    "dtype": (tensors(dtype=torch.float64), "value is torch.float32 .* but torch.float64"),
    "length": (tensors((1, 4, 11, 8)), r"length of query: their shards have \[8, 11, 8\]"),
    "value length": ({"value": torch.zeros(1, 4, 7, 8)}, "length of value"),
    "gradient": (tensors(requires_grad=True), "with a gradient on ranks"),
    "causal": ({"is_causal": True}, r"is_causal is False on ranks \[0, 2\], but True"),
    "window": ({"window": (3, 0)}, r"window is None .* but \(3, 0\)"),
    "scale": ({"scale": 0.25}, "scale is None .* but 0.25"),
    "strategy": ({"strategy": "ring"}, "strategy is 'auto' .* but 'ring'"),
    "mask": ({"attn_mask": ad.BlockSparse.local(24, 4)}, "attn_mask is None .* but BlockSparse"),
    "linear": ({"linear": ad.Linear()}, r"linear is None .* but Linear\('elu'"),
    "no tensor": ({"query": None}, "query is torch.float32 .* but None"),
    "bad option": ({"dropout_p": "half"}, "dropout_p is 0 .* but 'half'"),
}


def departs(name):
    """The call has been agreed on before, so the other ranks see nothing new in theirs."""
    usual = tensors()
    expected = parallel.attention(**usual)
    departure, message = DEPARTURES[name]
    with pytest.raises(ValueError, match=f"(?s)the ranks disagree.*{message}") as raised:
        parallel.attention(**usual | (departure if dist.get_rank() == 1 else {}))
    assert torch.equal(parallel.attention(**usual), expected)
    return str(raised.value)


@pytest.mark.parametrize("name", DEPARTURES)
def test_one_rank_departs(worlds, name):
    assert len(set(worlds[3].run(departs, name))) == 1


def other_departures():
    usual, odd = tensors(), dist.get_rank() == 1
    with torch.autocast("cpu", enabled=odd), pytest.raises(ValueError, match="autocast is off"):
        parallel.attention(**usual)
    with pytest.raises(ValueError, match=r"the function is attention .* but unshard"):
        parallel.unshard(usual["query"]) if odd else parallel.attention(**usual)
    with pytest.raises(ValueError, match=r"x is .*\(length, 2\) .* but .*\(length, 3\)"):
        parallel.unshard(torch.zeros(4, 2 + odd))
    parallel.attention(**usual, window=[3, 0] if odd else (3, 0), scale=1 if odd else 1.0)


def test_autocast_and_unshard_are_compared_but_not_spelling(worlds):
    worlds[3].run(other_departures)


def gated(*gates, **options):
    return {"linear": ad.Gated(*gates, **options), "is_causal": True}


def gates_depart():
    odd = dist.get_rank() == 1
    with pytest.raises(ValueError, match=r"length of linear.decay: their shards have \[8, 5, 8\]"):
        parallel.attention(**tensors() | gated(torch.zeros(1, 4, 5 if odd else 8)))
    with pytest.raises(ValueError, match=r"linear.beta is None .* but .*\(1, 4, length\)"):
        parallel.attention(**tensors() | gated(None, torch.zeros(1, 4, 8) if odd else None))


def test_gates_are_compared_as_shards(worlds):
    worlds[3].run(gates_depart)


PACKED = ad.Packed(*[torch.tensor([0, 9, 24])] * 2, 15, 15)
REFUSALS = [
    ({"strategy": "rnig"}, ad.ConfigError, "Did you mean 'ring'"),
    ({"backend": "niave"}, ad.ConfigError, "Did you mean 'naive'"),
    ({"strategy": "ring", "dropout_p": 0.1}, ad.NoBackendError, "a call without dropout"),
    (tensors((1, 2, 8, 8)) | {"dropout_p": 0.1}, ad.NoBackendError, "a head for each of 3 ranks"),
    ({"attn_mask": torch.ones(8, 8) > 0}, ValueError, "(1, 4, 24, 24)"),
    ({"window": (-1, 0)}, ValueError, "must not be negative"),
    ({"key": torch.zeros(8)}, ValueError, "key has no length"),
    ({"key": [1.0]}, TypeError, "key must be a tensor"),
    ({"seqlens": ad.Paged(torch.zeros(1, 1), torch.zeros(1))}, ValueError, "cannot be Paged"),
    (tensors(kv_len=4) | {"linear": ad.Linear(), "is_causal": True}, ad.NoBackendError, "as many"),
    (gated(torch.zeros(1, 4, 24)), ValueError, "linear.decay must be (1, 4, 24) or"),
    (gated(None, torch.zeros(())), ValueError, "linear.beta has no length"),
    (gated(None, [1.0]), TypeError, "linear.beta must be a tensor"),
    (gated(None) | {"seqlens": PACKED}, ad.NoBackendError, "first token a decay of -inf"),
    (
        gated(None, state=torch.zeros(1, 4, 8, 8), in_place=True) | tensors(requires_grad=True),
        ValueError,
        "linear.in_place takes no gradients",
    ),
    ({"unchecked_length": 30}, ValueError, "holds 10 rows, but query has 8"),
    ({"group": "context"}, TypeError, "group must be a ProcessGroup"),
]


def refused():
    for options, error, message in REFUSALS:
        with pytest.raises(error, match=re.escape(message)):
            parallel.attention(**tensors() | options)
    with pytest.raises(ValueError, match="dim must be a dimension of x"):
        parallel.shard(torch.zeros(5))


def test_a_call_that_is_wrong_on_every_rank_names_its_cause(worlds):
    worlds[3].run(refused)


def exchanges(options):
    with mock.patch.object(agreement, "_gather", wraps=agreement._gather) as gather:
        parallel.attention(**tensors(), **options)
    return [(call.args[1].device.type, call.args[1].nbytes) for call in gather.call_args_list]


def test_the_check_is_one_small_message_between_hosts_and_can_be_skipped(worlds):
    assert worlds[2].run(exchanges, {}) == [[("cpu", 56)]] * 2
    assert worlds[2].run(exchanges, {"unchecked_length": 16}) == [[]] * 2


def as_if_under_nccl():
    store = dist.group.WORLD.get_group_store()
    with (
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        mock.patch.object(dist, "ProcessGroupGloo", side_effect=OSError("gloo cannot connect")),
    ):
        messages = [departs(name) for name in ("heads", "length", "causal")]
    dist.barrier()
    board = agreement._boards[dist.group.WORLD]
    left = [turn for turn in range(next(board._turns)) if store.check([board._key(turn, 0)])]
    assert len(left) == 1
    return messages


def test_a_group_without_a_cpu_backend_agrees_through_its_store_and_leaves_it_tidy(worlds):
    first, *others = worlds[3].run(as_if_under_nccl)
    assert others == [first, first]


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="start the script with torchrun"):
        parallel.attention(**tensors())
