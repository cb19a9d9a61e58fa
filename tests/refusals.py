"""What each backend may refuse of the tests' fixed cases. Any other refusal fails the test.

This repeats the backends' own rules on purpose, so that one that narrows by accident is caught.
"""

import pytest
import torch

import attn_dispatch as ad


def has(call, features):
    return not call.features.isdisjoint(features.split())


def _beyond_torch(call):
    return has(call, "softcap sinks") or call.bias_dtype not in (None, call.dtype)


def _beyond_flash(call):
    top_left = call.is_causal and call.align == "top_left" and call.q_len != call.kv_len
    wide = call.dtype == torch.float32 or call.head_dim > 256
    return has(call, "mask bias block_sparse") or top_left or wide


def _beyond_cudnn(call):
    wide = call.dtype == torch.float32 or call.head_dim > 256
    is_triangle = call.is_causal and call.q_len == call.kv_len
    faulty = call.kv_len == 1 or (call.training and not is_triangle and call.kv_len % 128 == 64)
    return _beyond_torch(call) or wide or faulty or call.bias_grad or call.dropout_p * 16 % 1


EXPECTED = {
    "chunked_functions": lambda call: not has(call, "mask_mod score_mod"),
    "chunked_gated": lambda call: call.kind != "gated",
    "chunked_linear": lambda call: call.kind != "linear",
    "chunked_scaled": lambda call: (
        not has(call, "scaled") or has(call, "top_k dropout packed block_sparse")
    ),
    "chunked_softmax": lambda call: (
        not (has(call, "softcap sinks") and has(call, "causal window packed kv_lengths paged"))
    ),
    "cuda_linear": lambda call: call.kind != "linear",
    "cudnn": _beyond_cudnn,
    "fla": lambda call: (
        call.kind != "gated"
        or has(call, "packed deterministic")
        or (has(call, "feature_decay l2norm") and not has(call, "beta"))
        or (call.dtype != torch.bfloat16 and (call.training or call.q_len > 16))
        or (call.training and has(call, "head_decay") and not has(call, "beta"))
        or min(call.head_dim, call.value_dim) < 16
    ),
    "flash_attn2": lambda call: (
        _beyond_flash(call)
        or has(call, "sinks paged")
        or (has(call, "kv_lengths") and call.training)
        or call.batch > 65535
    ),
    "flash_attn4": lambda call: (
        _beyond_flash(call)
        or has(call, "dropout")
        or (has(call, "packed paged") and call.training)
        or (has(call, "paged") and call.window)
        or call.has_starts
        or call.batch > 65535
    ),
    "gather_picked": lambda call: not has(call, "top_k") or has(call, "dropout"),
    "gather_sparse": lambda call: call.kind != "sparse",
    "torch_efficient": _beyond_torch,
    "torch_flash": lambda call: _beyond_flash(call) or has(call, "softcap sinks kv_lengths paged"),
    "torch_sdpa": lambda call: has(call, "softcap sinks"),
    "triton_decode": lambda call: has(call, "backward dropout packed block_sparse"),
    "triton_fused": lambda call: has(call, "paged block_sparse"),
    "triton_gated": lambda call: call.kind != "gated",
    "triton_picked": lambda call: (
        not has(call, "top_k") or has(call, "dropout mask bias block_sparse alibi_grad")
    ),
    "triton_sparse": lambda call: call.kind != "sparse",
    "xformers": _beyond_torch,
}


def leaves(tensors, backward):
    return [x if isinstance(x, ad.Scaled) else x.detach().requires_grad_(backward) for x in tensors]


def takes(backend, query, key, value, backward=True, **options):
    """Whether the backend takes the call. It may refuse only what is expected of it."""
    tensors = leaves((query, key, value), backward)
    with torch.set_grad_enabled(backward):
        decision = ad.explain(*tensors, backend=backend, **options)
        if decision.chosen == backend:
            return True
        if backend in EXPECTED and EXPECTED[backend](decision.call):
            return False
        # The table is for a CPU and for sm90. Other cards have limits of their own.
        is_other_card = decision.machine.sm not in (None, 90)
        if is_other_card and ad.explain(*tensors, backend=backend, gpu="sm90", **options).chosen:
            return False
    reasons = "; ".join(map(str, decision.rejected[backend]))
    pytest.fail(f"{backend} is expected to take {decision.call}: {reasons}")


def skip_if_refused(backend, *tensors, **options):
    if not takes(backend, *tensors, **options):
        pytest.skip(f"{backend} refuses this call, as expected")


def has_gradients(backend, *tensors, **options):
    """Skips if the backend refuses even the output."""
    if takes(backend, *tensors, **options):
        return True
    skip_if_refused(backend, *tensors, backward=False, **options)
    return False
