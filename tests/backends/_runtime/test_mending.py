import pytest

pytest.importorskip("triton")

from attn_dispatch.backends._runtime.mending import with_lanes_apart


def evaluate(ptx, thread):
    """The last result of a few instructions of PTX."""
    operations = {
        "mul.wide.u32": int.__mul__,
        "cvt.u64.u32": int,
        "shl.b64": int.__lshift__,
        "and.b64": int.__and__,
        "or.b64": int.__or__,
    }
    registers = {"%r1": thread}
    for line in ptx.translate(str.maketrans(",{}", "   ")).split(";"):
        if (words := line.split()) and words[0] in operations:
            values = [registers[x] if x in registers else int(x, 0) for x in words[2:]]
            last = registers[words[1]] = operations[words[0]](*values)
    return last


HALVES = "mul.wide.u32 %rd1, %r1, 268435456; cvt.u64.u32 %rd2, %r1; shl.b64 %rd3, %rd2, 33;"


@pytest.mark.parametrize("operands", ["%rd1, %rd3", "%rd3, %rd1"])
def test_the_lower_lane_stays_out_of_the_upper(operands):
    ptx = f"{HALVES} or.b64 %rd4, {operands};"
    assert evaluate(ptx, 16) >> 32 == 33
    assert [evaluate(with_lanes_apart(ptx), n) >> 32 for n in range(128)] == [*range(0, 256, 2)]


def test_an_offset_of_64_bits_is_left_alone():
    ptx = f"{HALVES} shl.b64 %rd4, %rd2, 4; or.b64 %rd5, %rd1, %rd4;"
    assert with_lanes_apart(ptx) == ptx
