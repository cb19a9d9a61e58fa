"""The functions of flash-linear-attention and mamba-ssm, against their recurrences in float64."""

import itertools

import pytest
import torch
from torch.nn.functional import silu, softplus

import attn_dispatch as ad
from attn_dispatch import compat

LENGTH, HEADS, VALUE_HEADS, DIM, VALUE_DIM = 11, 2, 4, 16, 24
OFFSETS = [0, 4, 4, 5, LENGTH]
DELTA_RULES = [
    compat.chunk_gated_delta_rule,
    compat.fused_recurrent_gated_delta_rule,
    compat.chunk_kda,
    compat.fused_recurrent_kda,
]


def drawn(**shapes):
    return {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}


def assert_agree(got, expected, leaves=()):
    """Results, and the gradients of one random sum of them."""
    weights = [torch.randn(x.shape) for x in expected]

    def with_gradients(results):
        total = sum((x * weight).sum() for x, weight in zip(results, weights, strict=True))
        return [*results, *(torch.autograd.grad(total, [*leaves]) if leaves else ())]

    for ours, truth in zip(with_gradients(got), with_gradients(expected), strict=True):
        assert ours.shape == truth.shape
        assert (ours - truth).abs().max() <= 2e-5 * truth.abs().max()


def delta_rule(q, k, v, decay, beta, states, scale, offsets):
    """`decay` is (batch, length, value heads, 1 or key dim). Queries and keys are normalised."""
    q, k = (x.double().repeat_interleave(VALUE_HEADS // HEADS, 2) for x in (q, k))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    spans = itertools.product(range(len(q)), itertools.pairwise(offsets))
    outputs, finals = [], []
    for state, (row, span) in zip(states.double(), spans, strict=True):
        for t in range(*span):
            state = state * decay[row, t, :, :, None].double().exp()
            error = v[row, t] - torch.einsum("hk,hkv->hv", k[row, t], state)
            state = state + torch.einsum("hk,hv->hkv", k[row, t], beta[row, t, :, None] * error)
            outputs.append(scale * torch.einsum("hk,hkv->hv", q[row, t], state))
        finals.append(state)
    return torch.stack(outputs).view(v.shape), torch.stack(finals)


def delta_inputs(function, batch=2):
    keys, gates = (batch, LENGTH, HEADS, DIM), (batch, LENGTH, VALUE_HEADS)
    g = (*gates, DIM) if "kda" in function.__name__ else gates
    return drawn(q=keys, k=keys, v=(*gates, VALUE_DIM), g=g, beta=gates)


@pytest.mark.parametrize("function", DELTA_RULES)
def test_a_delta_rule_with_its_gates_given(function):
    x = delta_inputs(function)
    states = torch.randn(2, VALUE_HEADS, DIM, VALUE_DIM, requires_grad=True)

    def gates():
        return -x["g"].square(), x["beta"].sigmoid()

    g, beta = gates()
    given = x | {"g": g, "beta": beta, "use_qk_l2norm_in_kernel": True}
    got = function(**given, initial_state=states, output_final_state=True)
    g, beta = gates()
    decay = g.view(*beta.shape, -1)
    expected = delta_rule(x["q"], x["k"], x["v"], decay, beta, states, DIM**-0.5, [0, LENGTH])
    assert_agree(got, expected, [*x.values(), states])
    assert function(**given)[1] is None


@pytest.mark.parametrize(
    ("function", "options"),
    [(function, {}) for function in DELTA_RULES]
    + [(compat.chunk_kda, {"lower_bound": -5.0, "safe_gate": True})],
)
def test_a_delta_rule_with_raw_gates_sequences_and_transposed_states(function, options):
    x = delta_inputs(function, batch=1)
    x |= drawn(
        A_log=VALUE_HEADS,
        dt_bias=x["g"][0, 0].numel(),
        initial_state=(len(OFFSETS) - 1, VALUE_HEADS, VALUE_DIM, DIM),
    )
    got = function(
        **x, **options, scale=0.7, output_final_state=True, use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True, allow_neg_eigval=True,
        state_v_first=True, cu_seqlens=torch.tensor(OFFSETS),
    )  # fmt: skip
    raw = x["g"].double().view(1, LENGTH, VALUE_HEADS, -1) + x["dt_bias"].view(VALUE_HEADS, -1)
    rate = x["A_log"].double().exp()[:, None]
    decay = -5 * (rate * raw).sigmoid() if options else -rate * softplus(raw)
    beta, states = 2 * x["beta"].double().sigmoid(), x["initial_state"].mT
    output, final = delta_rule(x["q"], x["k"], x["v"], decay, beta, states, 0.7, OFFSETS)
    assert_agree(got, (output, final.mT), x.values())


@pytest.mark.parametrize("has_g", [False, True])
def test_the_recurrent_form_takes_a_decay_for_each_key_feature_and_no_beta(has_g):
    q, k, v, gk, g = (-x.detach().abs() for x in delta_inputs(compat.chunk_kda).values())
    got = compat.fused_recurrent_gated_delta_rule(
        q, k, v, g if has_g else None, gk, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    decay, states = gk + has_g * g[..., None], torch.zeros(2, VALUE_HEADS, DIM, VALUE_DIM)
    ones = torch.ones_like(g)
    assert_agree(got, delta_rule(q, k, v, decay, ones, states, DIM**-0.5, [0, LENGTH]))


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (compat.chunk_gated_delta_rule, "cp_context", object()),
        (compat.chunk_gated_delta_rule, "head_first", True),
        (compat.chunk_gated_delta_rule, "allow_neg_eigval", True),
        (compat.chunk_gated_delta_rule, "use_gate_in_kernel", True),
        (compat.chunk_gated_delta_rule, "cu_seqlens", torch.tensor(OFFSETS)),
        (compat.chunk_gated_delta_rule, "cu_seqlens_cpu", torch.tensor(OFFSETS)),
        (compat.chunk_gated_delta_rule, "g", torch.zeros(2, LENGTH, VALUE_HEADS, DIM)),
        (compat.fused_recurrent_gated_delta_rule, "gv", torch.zeros(1)),
        (compat.chunk_kda, "return_intermediate_states", True),
        (compat.chunk_kda, "A_log", torch.zeros(VALUE_HEADS)),
        (compat.chunk_kda, "initial_state", torch.zeros(2, VALUE_HEADS, VALUE_DIM, DIM)),
        (compat.fused_recurrent_kda, "beta", torch.zeros(2, LENGTH, HEADS)),
    ],
)
def test_a_delta_rule_names_what_it_cannot_take(function, name, value):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=rf"\b{name}\b"):
        function(**delta_inputs(function) | {name: value})


def mamba_step(state, x, dt, A, B, C, D, z):
    """One token of one sequence. `state` is (heads, dim, size), and `A` broadcasts to it."""
    B, C = (y.double().repeat_interleave(len(x) // len(y), 0)[:, None] for y in (B, C))
    state = state * (dt[..., None] * A).exp() + (dt * x)[..., None] * B
    return ((state * C).sum(-1) + D * x) * silu(z.double()), state


def scan_inputs(batch, skip=(VALUE_HEADS,)):
    rows, groups = (batch, LENGTH, VALUE_HEADS), (batch, LENGTH, HEADS, DIM)
    x = drawn(x=(*rows, VALUE_DIM), dt=rows, B=groups, C=groups, D=skip, z=(*rows, VALUE_DIM))
    x |= drawn(dt_bias=VALUE_HEADS, initial_states=(batch, VALUE_HEADS, VALUE_DIM, DIM))
    return x | {"A": (-torch.rand(VALUE_HEADS)).requires_grad_()}


@pytest.mark.parametrize("skip", [(VALUE_HEADS,), (VALUE_HEADS, VALUE_DIM)])
@pytest.mark.parametrize("apart", [(), ("seq_idx",), ("cu_seqlens",), ("seq_idx", "cu_seqlens")])
def test_the_mamba_scan(skip, apart):
    is_varlen = "cu_seqlens" in apart
    batch, offsets = 1 if is_varlen else 2, OFFSETS if apart else [0, LENGTH]
    x, cu_seqlens = scan_inputs(batch, skip), torch.tensor(offsets)
    numbers = torch.arange(len(offsets) - 1).repeat_interleave(cu_seqlens.diff())
    marks = {"seq_idx": numbers.expand(batch, -1), "cu_seqlens": cu_seqlens}
    got = compat.mamba_chunk_scan_combined(
        **x, **{name: marks[name] for name in apart}, chunk_size=256, dt_softplus=True,
        dt_limit=(0.2, 1.5), return_final_states=True, return_varlen_states=is_varlen,
    )  # fmt: skip
    dt = softplus(x["dt"].double() + x["dt_bias"]).clamp(0.2, 1.5)[..., None]
    A, D = x["A"][:, None, None], x["D"].view(VALUE_HEADS, -1)
    outputs, states = [], []
    for row, (start, end) in itertools.product(range(batch), itertools.pairwise(offsets)):
        state = x["initial_states"][row] * (start == 0)
        for t in range(start, end):
            token, B, C, z = (x[name][row, t] for name in "xBCz")
            output, state = mamba_step(state, token, dt[row, t], A, B, C, D, z)
            outputs.append(output)
        states.append(state.double())
    states = torch.stack(states)
    last = states.unflatten(0, (batch, -1))[:, -1]
    expected = (torch.stack(outputs).view(x["x"].shape), last, states)[: 2 + is_varlen]
    assert_agree(got, expected, x.values())


def test_the_mamba_scan_alone_returns_one_tensor_in_the_dtype_of_x():
    x, dt, B, C, *_, A = scan_inputs(2).values()
    output = compat.mamba_chunk_scan_combined(x.bfloat16(), dt, A, B.bfloat16(), C.bfloat16(), 64)
    assert (output.dtype, output.shape) == (torch.bfloat16, x.shape) and output.is_contiguous()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("return_varlen_states", True),
        ("A", torch.zeros(VALUE_HEADS, DIM)),
        ("D", torch.zeros(VALUE_DIM)),
        ("seq_idx", torch.zeros(LENGTH)),
        ("cu_seqlens", torch.tensor(OFFSETS)),
        ("initial_states", torch.zeros(2, VALUE_HEADS, DIM, VALUE_DIM)),
    ],
)
def test_the_mamba_scan_names_what_it_cannot_take(name, value):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        compat.mamba_chunk_scan_combined(**scan_inputs(2) | {name: value}, chunk_size=64)


def step_inputs(is_tied):
    channels, groups = (VALUE_HEADS, VALUE_DIM), (3, HEADS, DIM)
    dim, size = (1, 1) if is_tied else (VALUE_DIM, DIM)
    return {
        "x": torch.randn(3, *channels),
        "dt": torch.randn(3, VALUE_HEADS, dim).expand(3, *channels),
        "A": torch.rand(VALUE_HEADS, dim, size).neg().expand(*channels, DIM),
        "B": torch.randn(groups),
        "C": torch.randn(groups),
        "D": torch.randn(channels),
        "z": torch.randn(3, *channels),
        "dt_bias": torch.randn(VALUE_HEADS, dim).expand(channels),
    }


def stepped(states, x, rows):
    outputs, states = torch.zeros(x["x"].shape).double(), list(states.double())
    dt = softplus(x["dt"].double() + x["dt_bias"])
    for i, row in enumerate(rows):
        if row >= 0:
            outputs[i], states[row] = mamba_step(
                states[row], x["x"][i], dt[i], x["A"], x["B"][i], x["C"][i], x["D"], x["z"][i]
            )
    return outputs, torch.stack(states)


@pytest.mark.parametrize("is_tied", [True, False], ids=["mamba2", "mamba1"])
@pytest.mark.parametrize("rows", [None, [4, 0, 2], [-1, 0, -1], [-1, -1, -1]], ids=str)
def test_the_mamba_step_advances_its_state_in_place(is_tied, rows):
    x, state = step_inputs(is_tied), torch.randn(5 if rows else 3, VALUE_HEADS, DIM, VALUE_DIM).mT
    expected = stepped(state, x, rows or range(3))
    with ad.record() as decisions:
        output = compat.selective_state_update(
            state, **x, dt_softplus=True, state_batch_indices=rows and torch.tensor(rows)
        )
    assert_agree((output, state), expected)
    (spec,) = (decision.call.gated for decision in decisions)
    assert spec.in_place and spec.decay == ("head" if is_tied else "feature")


def test_the_mamba_step_without_heads():
    x = {name: y[:, :1] if len(y) == 3 else y[:1] for name, y in step_inputs(False).items()}
    state = torch.randn(3, 1, VALUE_DIM, DIM)
    expected = stepped(state, x, range(3))
    flat = {name: y.squeeze(1 if len(y) == 3 else 0) for name, y in x.items()}
    output = compat.selective_state_update(state[:, 0], **flat, dt_softplus=True)
    assert_agree((output[:, None], state), expected)


def test_the_mamba_step_takes_gradients():
    x, before = step_inputs(True), torch.randn(3, VALUE_HEADS, VALUE_DIM, DIM, requires_grad=True)
    leaves, state = [before, *(x[name].requires_grad_() for name in "xBCDz")], before.clone()
    output = compat.selective_state_update(state, **x, dt_softplus=True)
    assert_agree((output, state), stepped(before, x, range(3)), leaves)


def test_the_mamba_step_keeps_a_narrow_state_narrow():
    x, state = step_inputs(True), torch.randn(3, VALUE_HEADS, VALUE_DIM, DIM).bfloat16()
    output, after = stepped(state, x, range(3))
    assert_agree([compat.selective_state_update(state, **x, dt_softplus=True)], [output])
    torch.testing.assert_close(state, after.bfloat16())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("x", "dt", "gain"), [(2**11, 2**5, 2**-8), (2**-13, 2**-13, 2**6)])
def test_in_float16_mambas_write_may_leave_the_range(x, dt, gain, autocast):
    """One token's output is `dt * x * (B . C)`, and that fits."""
    expected = torch.full((1, 1, 4), dt * x * 8 * gain**2, dtype=torch.float16)
    x, dt = torch.full_like(expected, x), torch.full_like(expected, dt)
    B, A = torch.full((1, 1, 8), gain, dtype=torch.float16), -torch.ones(1, 4, 8)
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        step = compat.selective_state_update(torch.zeros(1, 1, 4, 8), x, dt, A, B, B)
        scan = compat.mamba_chunk_scan_combined(
            x[None], dt[..., :1], A[:, 0, 0], B[None], B[None], 8
        )
    assert torch.equal(step, expected) and torch.equal(scan[0], expected)


def test_the_mamba_step_on_an_empty_batch():
    state, x, B = torch.ones(2, 1, 4, 8), torch.zeros(0, 1, 4), torch.zeros(0, 1, 8)
    rows = torch.zeros(0, dtype=torch.int64)
    output = compat.selective_state_update(state, x, x, -state[0], B, B, state_batch_indices=rows)
    assert output.shape == x.shape and state.eq(1).all()
