"""An invented feature with a tensor: whatever does not list it refuses it, and the rest follows."""

import enum

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.api import attend_sorted
from attn_dispatch.backends._shared import pieces, repairs
from attn_dispatch.contract import registry
from attn_dispatch.contract.call import OPERANDS, Operand
from attn_dispatch.contract.kernel_backend import KernelBackend
from attn_dispatch.contract.machine import imagined
from attn_dispatch.frontend.arguments import LinearOptions, Options
from attn_dispatch.frontend.arrange import arrange
from attn_dispatch.frontend.describe import describe, wanted_gradients
from attn_dispatch.frontend.frame import frame_of
from attn_dispatch.parallel.job import ShardedJob
from attn_dispatch.parallel.strategy import decide
from tests.oracle import formula
from tests.problems import qkv

GQA = Options(enable_gqa=True)
LINEAR = GQA._replace(linear=LinearOptions("elu", True, 1e-6, False))
OFFSETS = torch.tensor([0, 2, 6])


class Invented(enum.StrEnum):
    GAIN = "gain"
    GAIN_GRAD = "gain_grad"


@pytest.fixture(autouse=True)
def gain_row(monkeypatch):
    """A factor for each row of the output."""
    row = Operand("batch heads q_len", Invented.GAIN, Invented.GAIN_GRAD, follows_layout=True)
    monkeypatch.setitem(OPERANDS, "gain", row)


def gained(batch=2, names=("gain",), **others):
    tensors = qkv((batch, 4, 6, 8), kv_heads=2, dtype=torch.float64, requires_grad=True)
    gains = {name: torch.randn(batch, 4, 6).double().requires_grad_() for name in names}
    return ad.Inputs(*tensors, extras=gains, **others)


def call_of(x, options=GQA):
    arranged = arrange(frame_of(x, options), options, x)
    return describe(arranged, options, wanted_gradients(x), "cpu")


def test_the_reference_lists_every_real_feature():
    assert registry.reference().features == set(ad.Feature)


def test_every_backend_refuses_it():
    x = gained()
    for name, backend in registry.backends().items():
        reasons = backend.rejections(call_of(x), imagined("sm90"))
        assert {"gain", "gain_grad"} <= {reason.got for reason in reasons}, name
    with pytest.raises(ad.NoBackendError, match="naive: feature: needs a call without gain"):
        attend_sorted(x, GQA, None)
    with pytest.raises(NotImplementedError, match="naive cannot take gain"):
        registry.reference().run(call_of(x), x)  # as second derivatives and the check do


def test_every_strategy_refuses_it():
    softmax = call_of(gained())
    linear = softmax.but(linear=call_of(gained(names=()), LINEAR).linear)
    for strategy, call in (("ring", softmax), ("all_to_all", softmax), ("state", linear)):
        decision = decide(ShardedJob(call, GQA, 2), "auto", imagined("sm90"))
        assert decision.chosen is None
        assert "gain" in {reason.got for reason in decision.rejected[strategy]}


def test_every_route_refuses_it():
    from attn_dispatch.frontend import dtensor

    class Own(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments, **keywords):
            return super().__torch_function__(*arguments, **keywords)

    x = gained()
    with pytest.raises(TypeError, match="SDPA, which cannot take gain"):
        attend_sorted(x._replace(query=x.query.as_subclass(Own)), GQA, None)
    with pytest.raises(ValueError, match="linear attention cannot take gain"):
        attend_sorted(x, LINEAR, None)
    with pytest.raises(ValueError, match="DTensors cannot take gain"):
        dtensor.attention(x, GQA, attend_sorted)
    compiled = torch.compile(lambda x: attend_sorted(x, GQA, None), backend="eager", fullgraph=True)
    with pytest.raises(ad.NoBackendError, match="without gain"):
        compiled(x)


def test_beams_are_not_folded_under_it():
    x = gained()
    x = x._replace(key=x.key[:1], value=x.value[:1])
    assert (call_of(x).batch, call_of(x._replace(extras={})).batch) == (2, 1)


def test_every_repair_that_would_move_its_rows_refuses_it():
    def inner(call):
        return lambda x: pytest.fail("it ran")

    packed = gained(1, seqlens=ad.Packed(OFFSETS, OFFSETS, 4, 4))
    paged = gained(seqlens=ad.Paged(torch.tensor([[0], [1]]), torch.tensor([6, 3])))
    with pytest.raises(NotImplementedError, match="tiles cannot take gain"):
        repairs.as_dense_mask(lambda _: False)(call_of(packed), inner)(packed)
    with pytest.raises(NotImplementedError, match="gather_pages cannot take gain"):
        repairs.gather_pages(call_of(paged), inner)
    with pytest.raises(NotImplementedError, match="pieces cannot take gain"):
        pieces.run(call_of(packed), packed, pieces.cut(call_of(packed), packed), inner)
    call = call_of(gained())
    assert repairs.fold_query_heads(call, lambda same: same) is call


def by_formula(x):
    output = formula(*x.qkv)
    for gain in x.extras.values():
        output = output * gain[..., None]
    return output


class Gained(KernelBackend):
    name = "gained"
    repairs = (repairs.split_batch(lambda _: 2), repairs.repeat_kv_heads, repairs.realign)

    def forward(self, call, inputs):
        return ad.Outputs(by_formula(inputs))

    def backward(self, call, inputs, outputs, grads):
        with ad.torch_private.autograd_restored():
            leaves = inputs.map(lambda _, x: x.detach().requires_grad_())
            tensors = list(leaves.operands().values())
            found = torch.autograd.grad(by_formula(leaves), tensors, grads.output)
        return ad.Gradients(*found[:3], extras=dict(zip(inputs.extras, found[3:], strict=True)))


@pytest.mark.parametrize("route", ["eager", "compiled", "batched gradients"])
def test_any_number_of_them_reach_a_backend_that_lists_it(route, monkeypatch):
    ad.register(Gained)
    reference = registry.reference()
    registry.backends()["gained"].features = reference.features | set(Invented)
    monkeypatch.setattr(reference, "prepare", lambda _: lambda x: ad.Outputs(by_formula(x)))
    x = gained(3, ("gain:0", "gain:1"))

    def attend(x):
        given = x.map(lambda _, tensor: tensor.transpose(1, 2))
        return attend_sorted(given, GQA._replace(layout="bshd"), "gained").transpose(1, 2)

    if route == "compiled":
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
    outputs, batched = (attend(x), by_formula(x)), route == "batched gradients"
    seed = torch.randn(*[2] * batched, *outputs[1].shape, dtype=torch.float64)
    tensors = list(x.operands().values())
    grads = [torch.autograd.grad(y, tensors, seed, is_grads_batched=batched) for y in outputs]
    torch.testing.assert_close((outputs[0], grads[0]), (outputs[1], grads[1]))


@pytest.mark.parametrize(
    ("gain", "error", "message"),
    [
        (torch.ones(2, 4, 5), ValueError, r"gain must be \(2, 4, 6\), got \(2, 4, 5\)"),
        (torch.ones(2, 4, 6).long(), TypeError, "gain must be .*int64"),
        (1.0, TypeError, "gain must be a tensor"),
    ],
)
def test_it_is_checked_by_its_row(gain, error, message):
    with pytest.raises(error, match=message):
        attend_sorted(gained()._replace(extras={"gain": gain}), GQA, None)


def test_a_state_has_an_entry_for_each_packed_sequence(monkeypatch):
    monkeypatch.setitem(OPERANDS, "gain", Operand("sequences heads head_dim", Invented.GAIN))
    x = gained(1, seqlens=ad.Packed(OFFSETS, OFFSETS, 4, 4))
    call = call_of(x._replace(extras={"gain": torch.ones(2, 4, 8)}))
    assert call.operands == (("gain", ("sequences", "heads", "head_dim")),)
    with pytest.raises(ValueError, match=r"gain must be \(2, 4, 8\)"):
        call_of(x._replace(extras={"gain": torch.ones(1, 4, 8)}))
    with pytest.raises(ValueError, match="gain takes no gradient"):
        call_of(x._replace(extras={"gain": torch.ones(2, 4, 8, requires_grad=True)}))


def test_a_slice_of_the_inputs_gives_that_slice_of_the_output():
    x = gained(3, mask=torch.rand(3, 1, 6, 6) < 0.8, sinks=torch.randn(4).double())

    def attend(x):
        return formula(*x.qkv, x.mask, sinks=x.sinks) * x.extras["gain"][..., None]

    part = x.slice(batch=range(1, 3), heads=range(1, 4), q_len=range(2, 5))
    torch.testing.assert_close(attend(part), attend(x)[1:, 1:, 2:5])
    keys = x.slice(kv_len=range(2))
    assert [t.shape[2:] for t in (keys.query, keys.value, keys.mask)] == [(6, 8), (2, 8), (6, 2)]
