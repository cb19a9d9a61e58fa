"""Inputs for the linear backends, and the checks that each of them must pass."""

import dataclasses
import itertools

import torch

import attn_dispatch as ad
from tests.oracle import assert_close, assert_matches, formula


@dataclasses.dataclass(frozen=True)
class Case:
    dtype: torch.dtype
    length: int
    features: int
    values: int
    feature_map: str | None = "elu"
    batch: int = 1
    heads: int = 1
    group: int = 1
    normalize: bool = True
    state: bool = False
    padded: bool = False
    layout: str = "bhsd"
    shifted: bool = False  # the tensors start one element into their storage

    def __str__(self):
        changed = (
            f"{field.name}={value}"
            for field in dataclasses.fields(self)[1:]
            if (value := getattr(self, field.name)) != field.default
        )
        return "-".join([str(self.dtype).removeprefix("torch."), *changed])

    def arguments(self, device="cpu"):
        """Query, key and value, and the keywords of a causal call."""
        generator = torch.Generator().manual_seed(0)

        def normal(*shape):
            return torch.randn(self.batch, *shape, generator=generator).to(device)

        query = normal(self.heads * self.group, self.length, self.features)
        key = normal(self.heads, self.length, self.features)
        value = normal(self.heads, self.length, self.values)
        if self.feature_map is None:
            query, key = query.abs(), key.abs()
        mask = state = None
        if self.padded:
            mask = normal(1, 1, self.length) > -0.5
            mask[0, ..., :3] = False
            key, value = (x.where(mask.mT, torch.nan) for x in (key, value))
        if self.state:
            shape = self.heads, self.features
            state = ad.LinearState(normal(*shape, self.values), 1 + normal(*shape).abs())
        linear = ad.Linear(self.feature_map, self.normalize, state=state, return_state=self.state)
        options = {"attn_mask": mask, "linear": linear, "layout": self.layout}
        options |= {"is_causal": True, "enable_gqa": self.group > 1}
        return [self._stored(x) for x in (query, key, value)], options

    def _stored(self, x):
        x = x.transpose(1, 2) if self.layout == "bshd" else x
        storage = x.new_empty(x.numel() + self.shifted, dtype=self.dtype)
        return storage[int(self.shifted) :].view(x.shape).copy_(x)

    def check(self, attention, device="cpu", backward=True):
        tensors, options = self.arguments(device)
        assert_matches(attention, *tensors, backward=backward, **options)


def check_pieces_equal_one_call(attention, case, cuts, device="cpu"):
    tensors, options = case.arguments(device)

    def in_pieces(query, key, value, *, linear, attn_mask, **options):
        outputs, state = [], linear.state
        for start, end in itertools.pairwise([0, *cuts, case.length]):
            output, state = attention(
                *(x[:, :, start:end] for x in (query, key, value)),
                attn_mask=None if attn_mask is None else attn_mask[..., start:end],
                linear=dataclasses.replace(linear, state=state),
                **options,
            )
            outputs.append(output)
        return torch.cat(outputs, 2), state

    assert_matches(in_pieces, *tensors, **options)


def check_float16_at_65536_tokens(attention, device="cpu", width=16):
    """The sums pass float16's largest number, and the gradients over them its smallest."""
    tensors, options = Case(torch.float16, 65536, width, width).arguments(device)
    tensors[2] += 2
    query, key, value = (x.requires_grad_() for x in tensors)
    output = attention(query, key, value, **options)
    tail = slice(-64, None)
    seed = 1000 * value.detach()[:, :, :64]  # as a loss scale would make it
    got = output[:, :, tail], *torch.autograd.grad(output[:, :, tail], tensors, seed)
    assert output.isfinite().all()

    query, key, value = wide = [x.detach().double().requires_grad_() for x in tensors]
    last = formula(query[:, :, tail], key, value, align="bottom_right", **options)
    exact = last, *torch.autograd.grad(last, wide, seed.double())
    # With values far from 0, dq and dk are what is left when the denominator's share cancels the
    # numerator's. Rounding is relative to those two.
    sums = {**options, "linear": dataclasses.replace(options["linear"], normalize=False)}
    top = formula(query[:, :, tail], key, value, align="bottom_right", **sums)
    shares = last, *torch.autograd.grad(top * (last / top).detach(), wide, seed.double())
    for name, ours, theirs, share in zip(
        ("output", "dq", "dk", "dv"), got, exact, shares, strict=True
    ):
        assert (ours - theirs).norm() < 2 * torch.finfo(torch.float16).eps * share.norm(), name
    assert_close(got[0], last, last.half(), torch.float16)


def gradient_errors(attention, reference, tensors, options):
    """The relative errors of dq, dk and dv, under output gradients that a loss scale enlarged."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    wide = [x.detach().double().requires_grad_() for x in tensors]
    output = attention(*leaves, **options)
    seed = 1024 * torch.randn_like(output)
    found = torch.autograd.grad(output, leaves, seed)
    exact = torch.autograd.grad(reference(*wide, **options), wide, seed.double())
    return [float((x - y).norm() / y.norm()) for x, y in zip(found, exact, strict=True)]


def check_values_with_a_mean(attention, case, mean, earlier, device="cpu"):
    """dq and dk are then small differences of large terms. `earlier` tokens are in the state."""
    tensors, options = case.arguments(device)
    tensors[2] += mean
    if earlier:
        shape = case.batch, case.heads, case.features, case.values + 1
        noise = earlier**0.5 * torch.randn(shape, device=device)
        k_sum = earlier + noise[..., 0]
        state = ad.LinearState(mean * k_sum[..., None] + noise[..., 1:], k_sum)
        options["linear"] = dataclasses.replace(options["linear"], state=state)
    errors = gradient_errors(attention, formula, tensors, options)
    assert all(error < torch.finfo(case.dtype).eps for error in errors), errors


def check_empty_rows_and_nan(attention, dtype, device="cpu"):
    case = Case(dtype, 40, 16, 16, "relu", padded=True)
    tensors, options = case.arguments(device)
    options["linear"] = ad.Linear("relu", eps=0.0)
    query, key, value = (x.requires_grad_() for x in tensors)
    output = attention(query, key, value, **options)
    gradients = torch.autograd.grad(output, tensors, torch.ones_like(output))
    for x in (output, *gradients):
        assert x.isfinite().all()
        assert not x[:, :, :3].any()

    query.detach()[0, 0, 20, 5] = torch.nan
    output = attention(query, key, value, **options)
    assert output[0, 0].isnan().any(1).nonzero().flatten().tolist() == [20]
