"""flash-linear-attention 0.6's gated functions on the CPU, with their leading parameters.

The chunked ones take differences of running sums of decays, as the real ones do.
"""

import torch


def _recur(q, k, v, decay, beta, scale, state, wants_state, l2norm, in_chunks):
    """All are (batch, length, heads, ...). `decay` is for each head or each feature."""
    assert state is None or state.dtype == torch.float32
    dtype, group = q.dtype, v.shape[2] // q.shape[2]
    assert beta is not None or group == 1
    assert beta is None or beta.shape == v.shape[:3]
    q, k = (x.float().repeat_interleave(group, 2) for x in (q, k))
    if l2norm:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    decay = torch.zeros(v.shape[:3]) if decay is None else decay
    decay = decay.reshape(*v.shape[:3], -1, 1)
    if in_chunks:
        sums = [part.cumsum(1) for part in decay.split(64, 1)]
        decay = torch.cat([x.diff(dim=1, prepend=torch.zeros_like(x[:, :1])) for x in sums], 1)
    state = torch.zeros(len(v), v.shape[2], k.shape[3], v.shape[3]) if state is None else state
    rows = []
    for t in range(v.shape[1]):
        state, new = state * decay[:, t].exp(), v[:, t].float()
        if beta is not None:
            new = beta[:, t, :, None] * (new - (k[:, t, :, :, None] * state).sum(2))
        state = state + k[:, t, :, :, None] * new[:, :, None]
        rows.append((q[:, t, :, :, None] * state).sum(2) * (scale or k.shape[3] ** -0.5))
    return torch.stack(rows, 1).to(dtype), state if wants_state else None


def chunk_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False,
    use_qk_l2norm_in_kernel=False,
):  # fmt: skip
    assert g.shape == v.shape[:3]
    rest = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel
    return _recur(q, k, v, g, beta, *rest, in_chunks=True)


def chunk_kda(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False,
    use_qk_l2norm_in_kernel=False,
):  # fmt: skip
    assert g.shape == (*v.shape[:3], k.shape[3])
    rest = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel
    return _recur(q, k, v, g, beta, *rest, in_chunks=True)


def fused_recurrent_gated_delta_rule(
    q, k, v, g=None, gk=None, gv=None, beta=None, scale=None, initial_state=None,
    output_final_state=False, use_qk_l2norm_in_kernel=False,
):  # fmt: skip
    assert gv is None and (g is None or g.ndim == 3) and (gk is None or gk.ndim == 4)
    rest = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel
    with torch.no_grad():
        return _recur(q, k, v, gk if g is None else g, beta, *rest, in_chunks=False)


def chunk_simple_gla(
    q, k, v, g=None, g_gamma=None, scale=None, initial_state=None, output_final_state=False
):
    assert g_gamma is None and (g is None or g.shape == v.shape[:3])
    return _recur(q, k, v, g, None, scale, initial_state, output_final_state, False, True)


def fused_recurrent_simple_gla(
    q, k, v, g=None, g_gamma=None, scale=None, initial_state=None, output_final_state=False
):
    assert g_gamma is None and (g is None or g.shape == v.shape[:3])
    return _recur(q, k, v, g, None, scale, initial_state, output_final_state, False, False)


FUNCTIONS = {
    "gated_delta_rule": (chunk_gated_delta_rule, fused_recurrent_gated_delta_rule),
    "kda": (chunk_kda,),
    "simple_gla": (chunk_simple_gla, fused_recurrent_simple_gla),
}


def files():
    """Those of a package that has these functions."""
    modules = {f"fla/ops/{family}.py": f"from {__name__} import *" for family in FUNCTIONS}
    return {"fla/__init__.py": "", "fla/ops/__init__.py": "", **modules}
