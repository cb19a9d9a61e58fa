import pytest
import torch

import attn_dispatch as ad
from tests.plugins import chosen, plugin
from tests.problems import qkv


def test_a_new_backend_joins_calls_that_were_seen_before():
    ad.configure(tune="off")
    assert chosen(*qkv()) != "newcomer"
    plugin("newcomer")
    assert chosen(*qkv()) == "newcomer"


def test_a_backend_gets_4d_tensors_and_only_the_features_that_it_lists():
    @ad.register
    class Tiny(ad.Backend):
        name = "tiny"

        def run(self, call, inputs):
            scores = torch.einsum("bhqd,bhkd->bhqk", inputs.query, inputs.key) * call.scale
            return ad.Outputs(scores.softmax(-1) @ inputs.value)

    x = torch.randn(5, 8)
    torch.testing.assert_close(*(ad.attention(x, x, x, backend=name) for name in ("tiny", "naive")))
    reasons = ad.explain(x.requires_grad_(), x, x, is_causal=True).rejected["tiny"]
    assert [reason.got for reason in reasons] == ["backward", "causal"]


@pytest.mark.parametrize(
    ("name", "attributes", "message"),
    [
        ("naive", {}, "'naive' is taken"),
        ("a,b", {}, "name must be a word"),
        ("loose", {"requires": ad.Sm(min=80)}, "requires must be a collection of Requirement"),
        ("loose", {"features": {"causal"}}, "features must be a collection of Feature"),
    ],
)
def test_a_bad_class_is_refused(name, attributes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plugin(name, **attributes)
