"""What the core does for gated attention, whichever backend runs it."""

import json
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attn_dispatch as ad
from attn_dispatch.contract import registry
from attn_dispatch.doctor import probe
from tests.backends.gated_cases import Layer, changed, map_gates
from tests.oracle import assert_gated_matches, formula
from tests.plugins import chosen, plugin

LAYER = Layer(key_dim=8, value_dim=4, group=2)
ROWS, STATE = (2, 5, 4), (2, 4, 8, 4)


def arguments(layer=LAYER):
    return layer.arguments("cpu", (5, 5))


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"decay": torch.full(ROWS, 0.5)}, ValueError, r"linear.decay .* at most 0, got 0.5"),
        ({"beta": torch.full(ROWS, 2.5)}, ValueError, "linear.beta must be from 0 to 2, got 2.5"),
        ({"beta": -torch.ones(ROWS)}, ValueError, "linear.beta must be from 0 to 2"),
        (
            {"decay": torch.zeros(2, 4, 5)},
            ValueError,
            r"decay must be \(2, 5, 4\) or .*\(2, 4, 5\)",
        ),
        ({"decay": torch.zeros(*ROWS, 4)}, ValueError, r"linear.decay .* \(2, 5, 4, 8\)"),
        ({"beta": torch.zeros(*ROWS, 8)}, ValueError, r"linear.beta must be \(2, 5, 4\), got"),
        ({"decay": -1.0}, TypeError, "linear.decay must be a tensor"),
        ({"beta": torch.ones(ROWS).long()}, TypeError, "linear.beta must be torch.float16"),
        ({"state": torch.zeros(2, 4, 4, 8)}, ValueError, r"linear.state must be \(2, 4, 8, 4\)"),
        ({"state": (1, 2)}, TypeError, "linear.state must be a tensor"),
        ({"l2norm": "yes"}, TypeError, "linear.l2norm"),
        ({"in_place": True, "state": None}, ValueError, "in_place needs a linear.state"),
        ({"in_place": True, "state": torch.zeros(()).expand(STATE)}, ValueError, "not expanded"),
        (
            {"in_place": True, "beta": torch.ones(ROWS).requires_grad_()},
            ValueError,
            "in_place takes",
        ),
    ],
)
def test_a_wrong_field_is_named(fields, error, words):
    tensors, options = arguments()
    ad.attention(*tensors, **options)  # a kept plan checks values too
    with pytest.raises(error, match=words):
        ad.attention(*tensors, **changed(options, **fields))


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"is_causal": False}, "is_causal=True"),
        ({"enable_gqa": False}, "enable_gqa=True"),
        ({"window": (2, 0)}, "cannot take window"),
        ({"softcap": 5.0}, "cannot take softcap"),
        ({"dropout_p": 0.1}, "cannot take dropout_p"),
        ({"return_lse": True}, "cannot take return_lse"),
        ({"sinks": torch.zeros(2)}, "cannot take sinks"),
        ({"attn_mask": torch.zeros(5)}, "a float attn_mask"),
        ({"attn_mask": torch.ones(5, 5).bool()}, "key-padding mask only"),
        ({"seqlens": ad.KVLengths(torch.tensor([1, 2]))}, "KVLengths"),
    ],
)
def test_a_wrong_keyword_is_named(keywords, words):
    tensors, options = arguments()
    with pytest.raises(ValueError, match=words):
        ad.attention(*tensors, **options | keywords)


def test_queries_and_keys_must_pair_up():
    (query, key, value), options = arguments(Layer(packed=True))
    with pytest.raises(ValueError, match="one length, got 1 and 10"):
        ad.attention(query[:, :1], key, value, **options)
    with pytest.raises(ValueError, match="query has 2 heads, key 1"):
        ad.attention(query, key[:, :, :1], value, **options)
    cu_q = options["seqlens"].cu_q
    options["seqlens"] = ad.Packed(cu_q, cu_q.clone(), 9, 9)
    assert_gated_matches(ad.attention, query, key, value, **options)
    options["seqlens"].cu_k[1] = 4
    with pytest.raises(ValueError, match="cu_k must equal cu_q"):
        ad.attention(query, key, value, **options)


def test_nan_in_a_gate_is_no_fault():
    tensors, options = arguments()
    options["linear"].decay[0, 0, 0] = options["linear"].beta[0, 0, 1] = math.nan
    output, _ = ad.attention(*tensors, **options)
    assert output[:, -1].isnan().all(-1).tolist() == [[True, True, False, False], [False] * 4]


@pytest.mark.parametrize("packed", [False, True])
def test_no_tokens_return_the_state(packed):
    tensors, options = Layer(packed=packed).arguments("cpu", (0, 0))
    first = options["linear"].state.requires_grad_()
    output, state = ad.attention(*tensors, **options)
    assert output.shape == tensors[2].shape
    assert torch.equal(state, first)
    assert torch.equal(torch.autograd.grad(state, first, first)[0], first)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_other_ranks(layout):
    tensors, options = arguments(Layer(decay="feature", group=2, layout=layout))
    expected = ad.attention(*tensors, **options)
    for view, in_place in ((lambda x: x[:, None], False), (lambda x: x[1], True)):
        state = view(options["linear"].state)
        part = changed(map_gates(options, view), state=state, in_place=in_place)
        found = ad.attention(*map(view, tensors), **part)
        torch.testing.assert_close(found, tuple(map(view, expected)))
    torch.testing.assert_close(options["linear"].state[1], expected[1][1])


def test_autocast_leaves_gates_and_the_state_alone():
    calls = plugin("watching")
    tensors, options = arguments()
    expected = ad.attention(*(x.bfloat16() for x in tensors), **options)
    with torch.autocast("cpu"):
        found = ad.attention(*tensors, **options)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert calls[-1].gated.decay_dtype == calls[-1].gated.state_dtype == torch.float32


def test_checkpointing():
    def checkpointed(*tensors, **options):
        return checkpoint(ad.attention, *tensors, use_reentrant=False, **options)

    tensors, options = arguments()
    assert_gated_matches(checkpointed, *tensors, **options)


def test_in_place_under_inference_mode():
    with torch.inference_mode():
        tensors, options = arguments()
        options = changed(options, in_place=True)
        assert_gated_matches(ad.attention, *tensors, backward=False, **options)


def test_checks_and_timings_do_not_advance_the_state(empty_cache):
    calls = plugin("one"), plugin("other")
    tensors, options = arguments()
    assert_gated_matches(ad.attention, *tensors, backward=False, **changed(options, in_place=True))
    assert all(len(made) > 2 for made in calls)


def test_a_backend_that_fails_halfway_leaves_the_state_whole(empty_cache):
    def fail(call, outputs):
        if call.batch == 3:  # after it has passed its check, and written the state
            raise RuntimeError("broken")

    plugin("halfway", effect=fail)
    ad.configure(tune="off")
    tensors, options = LAYER.arguments("cpu", (5, 5, 5))
    options = changed(options, in_place=True)
    with ad.record() as decisions:
        assert_gated_matches(ad.attention, *tensors, backward=False, **options)
    assert decisions[0].rejected["halfway"][0].code == "failed"


def test_a_later_failure_in_place_is_raised(empty_cache):
    faults = []
    plugin("later", effect=lambda *_: faults and 1 / 0)
    ad.configure(tune="off")
    tensors, options = arguments()
    options = changed(options, in_place=True)
    assert chosen(*tensors, **options) == "later"
    faults.append(True)
    with pytest.raises(ZeroDivisionError):
        ad.attention(*tensors, **options)


def test_the_first_use_check_catches_a_state_that_is_not_written(empty_cache):
    def run(self, call, x):
        return registry.reference().run(call, x.map(lambda _, tensor: tensor.clone()))

    plugin("forgetful", run=run)
    tensors, options = arguments()
    assert chosen(*tensors, **changed(options, in_place=True)) == "chunked_gated"


def test_inductor_writes_in_place():
    tensors, options = arguments()
    exact = formula(*tensors, **options)
    found = torch.compile(ad.attention, fullgraph=True)(*tensors, **changed(options, in_place=True))
    assert found[1] is options["linear"].state
    torch.testing.assert_close(found, exact)


def test_explain_rules_and_doctor():
    tensors, options = arguments()
    decision = ad.explain(*tensors, **options)
    assert (decision.chosen, decision.call.kind) == ("chunked_gated", "gated")
    assert decision.eligible.keys() == {"chunked_gated", "naive"}
    assert "beta causal gated head_decay l2norm" in str(decision)
    assert json.dumps(decision.to_dict())
    ad.configure(rules=[{"when": {"kind": "gated"}, "prefer": "naive"}])
    assert chosen(*tensors, **options) == "naive"
    assert probe.run("chunked_gated").detail.startswith("ran forward and backward")
