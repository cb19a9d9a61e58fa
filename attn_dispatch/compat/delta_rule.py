"""flash-linear-attention's Gated DeltaNet and KDA.

Its chunked and recurrent forms are one function, so here the dispatcher chooses between them.
Arguments that only tune its kernels are accepted: they change no result.
"""

from torch import Tensor
from torch.nn.functional import softplus

from attn_dispatch.compat.flash import check_rank
from attn_dispatch.compat.recurrence import check_shape, recur, sequences, widened
from attn_dispatch.options.linear import Gated
from attn_dispatch.options.seqlens import Packed

Result = tuple[Tensor, Tensor | None]


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | Packed | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
) -> Result:
    """Gated DeltaNet on (batch, length, heads, dim), with `g` a log decay for each value head.

    Returns the output, and the final state or None: (sequences, value heads, key dim, value dim).
    """
    _check_honoured(cp_context, return_intermediate_states, cu_seqlens, cu_seqlens_cpu)
    return fused_recurrent_gated_delta_rule(
        q, k, v, g, None, None, beta, scale, initial_state, output_final_state,
        use_qk_l2norm_in_kernel, use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel,
        allow_neg_eigval, state_v_first, cu_seqlens,
    )  # fmt: skip


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | Packed | None = None,
) -> Result:
    """`chunk_gated_delta_rule`, with `gk` a further log decay for each feature of the key."""
    check_rank("batch, length, heads, dim", q=q, k=k, v=v)
    if gv is not None:
        raise NotImplementedError("gv, a decay for each feature of the value, is not supported")
    check_shape("g", g, v.shape[:3])
    check_shape("gk", gk, (*v.shape[:3], k.shape[3]))
    if use_gate_in_kernel and (g is None or A_log is None):
        raise ValueError("use_gate_in_kernel=True needs g and A_log")
    decay = _decay(g, use_gate_in_kernel, A_log, dt_bias)
    if gk is not None:
        decay = gk if decay is None else widened(gk) + decay[..., None]
    beta = _beta(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return _delta_rule(
        q, k, v, decay, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        state_v_first, cu_seqlens,
    )  # fmt: skip


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | Packed | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
) -> Result:
    """`chunk_gated_delta_rule`, with `g` shaped (batch, length, value heads, key dim)."""
    _check_honoured(cp_context, return_intermediate_states, cu_seqlens, cu_seqlens_cpu)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("safe_gate=True with use_gate_in_kernel=True needs lower_bound")
    return fused_recurrent_kda(
        q, k, v, g, beta, A_log, dt_bias, scale, initial_state, output_final_state,
        use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval,
        lower_bound, state_v_first, cu_seqlens,
    )  # fmt: skip


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | Packed | None = None,
) -> Result:
    """`chunk_kda`, with its arguments in another order."""
    check_rank("batch, length, heads, dim", q=q, k=k, v=v, g=g)
    check_shape("g", g, (*v.shape[:3], k.shape[3]))
    decay = _decay(g, use_gate_in_kernel, A_log, dt_bias, lower_bound)
    beta = _beta(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return _delta_rule(
        q, k, v, decay, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        state_v_first, cu_seqlens,
    )  # fmt: skip


def _delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor | None,
    beta: Tensor,
    scale: float | None,
    state: Tensor | None,
    return_state: bool,
    l2norm: bool,
    v_first: bool,
    cu_seqlens: Tensor | Packed | None,
) -> Result:
    packed = sequences(cu_seqlens, q)
    if state is not None:
        count = q.shape[0] if packed is None else packed.cu_q.shape[0] - 1
        dims = (v.shape[3], k.shape[3]) if v_first else (k.shape[3], v.shape[3])
        check_shape("initial_state", state, (count, v.shape[2], *dims))
        state = state.mT if v_first else state
    gated = Gated(decay, beta, l2norm=l2norm, state=state, return_state=return_state)
    output, final = recur(q, k, v, gated, scale, packed)
    return output, final.mT if v_first and final is not None else final


def _decay(
    g: Tensor | None,
    is_raw: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None = None,
) -> Tensor | None:
    if g is None or not is_raw:
        if A_log is not None or dt_bias is not None:
            raise ValueError("A_log and dt_bias need use_gate_in_kernel=True")
        return g
    check_shape("A_log", A_log, g.shape[2:3])
    check_shape("dt_bias", dt_bias, (g.shape[2:].numel(),), g.shape[2:])
    raw = widened(g) if dt_bias is None else widened(g) + dt_bias.reshape(g.shape[2:])
    rate = 1.0 if A_log is None else widened(A_log if g.ndim == 3 else A_log[:, None]).exp()
    return softplus(raw) * -rate if lower_bound is None else (raw * rate).sigmoid() * lower_bound


def _beta(beta: Tensor | None, v: Tensor, is_logit: bool, doubled: bool) -> Tensor:
    if doubled and not is_logit:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")
    check_shape("beta", beta, v.shape[:3])
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    beta = widened(beta).sigmoid() if is_logit else beta
    return 2 * beta if doubled else beta


def _check_honoured(
    cp_context: object, intermediate_states: bool, cu_seqlens: object, cu_seqlens_cpu: object
) -> None:
    if cp_context is not None:
        raise NotImplementedError("cp_context is not supported: use attn_dispatch.parallel")
    if intermediate_states:
        raise NotImplementedError("return_intermediate_states is not supported: none is stored")
    if cu_seqlens is None and cu_seqlens_cpu is not None:
        raise ValueError("cu_seqlens_cpu is a copy of cu_seqlens, which was not given")
