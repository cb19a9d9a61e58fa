from attn_dispatch.contract.call import Call, LinearSpec

ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]


def linear_call(dtype, features, values, length=4096, heads=8, **fields):
    return Call(
        device="cuda", dtype=dtype, batch=1, heads=heads, kv_heads=heads, q_len=length,
        kv_len=length, head_dim=features, value_dim=values, is_causal=True,
        linear=LinearSpec("elu", True, 1e-6, False, False), **fields,
    )  # fmt: skip
