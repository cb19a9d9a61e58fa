"""`torch.onnx.export`, run in onnxruntime."""

import pytest
import torch
from torch.export import Dim

import attn_dispatch as ad
from tests.problems import qkv

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.any_torch


def in_onnxruntime(model, *inputs, **settings):
    program = torch.onnx.export(model, inputs, dynamo=True, verbose=False, **settings)
    session = onnxruntime.InferenceSession(
        program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )

    def run(*tensors):
        feeds = {x.name: t.numpy() for x, t in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.from_numpy(x) for x in session.run(None, feeds)]

    return run


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, query, key, value):
        return self.function(query, key, value)


def test_softmax_options_at_any_length():
    slopes, sinks = torch.rand(4), torch.randn(4)

    def calls(query, key, value):
        capped, lse = ad.attention(
            query, key, value, key[:, :1, None, :, 0] > -0.5, window=(2, 0), softcap=1.5,
            alibi_slopes=slopes, sinks=sinks, align="bottom_right", enable_gqa=True,
            return_lse=True,
        )  # fmt: skip
        rows = (x.transpose(1, 2).contiguous() for x in (query, key, value))
        plain = ad.attention(*rows, is_causal=True, enable_gqa=True, layout="bshd")
        return [capped, lse, plain.view(*plain.shape[:2], -1)]

    sizes = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}] * 3
    example = qkv((2, 4, 5, 8), kv_len=7, kv_heads=2)
    run = in_onnxruntime(Calls(calls), *example, dynamic_shapes=sizes)
    for tensors in (example, qkv((3, 4, 40, 8), kv_len=33, kv_heads=2)):
        torch.testing.assert_close(run(*tensors), calls(*tensors))


def test_lengths_and_layouts_of_a_program_that_was_exported_before():
    offsets, layout = torch.tensor([0, 3, 7]), ad.BlockSparse(torch.eye(2), 4)
    paged = ad.Paged(torch.tensor([[0, -7]]), torch.tensor([5]))

    def calls(query, key, value):
        packed = ad.Packed(offsets, offsets, 4, 4)
        spoilt = value.masked_fill(torch.arange(8)[:, None] >= 5, torch.nan)
        return [
            ad.attention(query, key, value, layout, is_causal=True, seqlens=packed),
            ad.attention(query, key, spoilt, key, scale=0.2, seqlens=ad.KVLengths(paged.lengths)),
            ad.attention(query, key, spoilt, is_causal=True, align="bottom_right", seqlens=paged),
        ]

    tensors = qkv((1, 2, 8, 8))
    run = in_onnxruntime(torch.export.export(Calls(calls), tensors), *tensors)
    torch.testing.assert_close(run(*tensors), calls(*tensors))


def test_a_patched_model():
    layer = torch.nn.MultiheadAttention(16, 2, batch_first=True).eval()
    model = Calls(layer)
    model.forward = lambda x: layer(x, x, x, need_weights=False)[0]
    x = torch.randn(2, 5, 16)
    with ad.patch_sdpa():
        torch.testing.assert_close(in_onnxruntime(model, x)(x), [model(x)])


def test_linear_attention_is_refused_by_name():
    with pytest.raises(Exception, match="an ONNX export cannot take linear attention"):
        in_onnxruntime(Calls(lambda *x: ad.attention(*x, linear=ad.Linear())), *qkv())
