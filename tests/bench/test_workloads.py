import re

import pytest

from attn_dispatch.bench.drawn import MAX_DRAWN, drawn_cases
from attn_dispatch.bench.workloads import UsageError, load, select_cases

ONE_CASE = "[g]\nc = { shape = [1, 4, 2, 8, 8, 16], causal = true }\n"


def loaded(tmp_path, content):
    path = tmp_path / "w.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(path)


def test_the_shipped_suite_has_thirty_cases_in_five_groups():
    groups = [case.group for case in load() if case.in_suite]
    counts = {group: groups.count(group) for group in groups}
    assert counts == {"dense": 10, "decode": 5, "masked": 7, "sparse": 4, "linear": 4}


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    windows = ONE_CASE.replace("\n", "\r\n").encode("utf-8-sig")
    assert loaded(tmp_path, windows) == loaded(tmp_path, ONE_CASE)


@pytest.mark.parametrize("spelling", ["bf16", "BFloat16", "torch.bfloat16"])
def test_dtype_spellings(tmp_path, spelling):
    (case,) = loaded(tmp_path, ONE_CASE.replace("causal = true", f'dtype = "{spelling}"'))
    assert case.spec.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("causal", "casual", "g.c: unknown key 'casual'. Did you mean 'causal'?"),
        (", 16]", "]", "shape: expected six positive integers"),
        ("[1,", "[0,", "got [0, 4, 2, 8, 8, 16]"),
        ("4, 2", "4, 3", "4 query heads are not a multiple of 3 kv heads"),
        ("8, 8", "1048576, 1048576", "over the limit of 2^38"),
        ("causal = true", 'dtype = "int8"', "dtype: 'int8' is not allowed"),
        ("causal = true", "softcap = nan", "softcap: "),
        ("causal = true", "window = [-1, 0]", "window: "),
        ("causal = true", "recorded = { scael = 1.0 }", "g.c: recorded.scael: Unexpected"),
        ("causal = true", "recorded = { block = 'x' }", "g.c: recorded.block: "),
        ("causal = true", "recorded = { scale = 1.0 }", "three lists of four strides"),
        ("causal = true", "block = 4", "one of density and pattern"),
        ("causal = true", "linear = true, softcap = 5.0", "linear does not combine with softcap"),
        ("causal = true", "state = true", "state needs decay or delta"),
        ("causal = true", "delta = true", "as many query as key heads, got 4 and 2"),
        ("2, 8, 8, 16], causal", "4, 8, 8, 16], v_heads = 6, delta", "v_heads=6 is not a multiple"),
        (
            "2, 8, 8, 16], causal",
            "4, 8, 8, 16], page = 4, delta",
            "delta does not combine with page",
        ),
        ("causal = true", "beams = 2", "beams needs a query length of 1, got 8"),
        ("causal = true", "docs = 9", "docs=9 needs"),
        ("causal = true", 'mod = "prefix"', "mod: Input should be 'causal', 'window', 'prefix_lm'"),
        ("causal = true", 'mod = "window"', 'mod = "window" needs reach'),
        ("causal = true", "reach = 0", 'reach goes with mod = "window" or "neighbourhood"'),
        ("causal = true", 'mod = "causal", docs = 2', 'docs goes with mod = "documents"'),
        ("causal = true", 'mod = "neighbourhood", reach = 1', "a length that is a square, got 8"),
        ("8, 8, 16]", '7, 7, 16], mod = "block_diffusion", span = 2', "an even length, got 7"),
        ("8, 8, 16]", '4, 8, 16], mod = "causal"', "mod needs equal lengths, got 4 and 8"),
        ("8, 8, 16]", '1048576, 1048576, 16], mod = "window", reach = 1', "limit of 2^38"),
        ("causal = true", "fresh = true", "fresh needs mod, topk or block"),
        ("causal = true", "shared = true", "shared needs topk"),
        ("causal = true", "topk = 2, density = 0.5", "topk does not combine with density"),
        ("causal = true", "topk = 2, block = 9", "block=9 is more than the 8 keys"),
        ("8, 8, 16]", "8, 4, 16], topk = 2", "topk needs a key for each query, got 4 for 8"),
        ("8, 8, 16]", "65536, 65536, 16], topk = 2", "131072 rows of 65536 blocks is over"),
        ("causal = true", "latent = true, dv = 32", "latent needs a dv of at most the head dim 16"),
        ("causal = true", 'cache = "int8"', "cache: Input should be 'float8_e4m3fn' or"),
        (
            "causal = true",
            'cache = "float8_e5m2", train = true',
            "cache does not combine with train",
        ),
        ("shape = [1, 4, 2, 8, 8, 16], causal = true", "config = {}", "model: Field required"),
        (
            "shape = [1, 4, 2, 8, 8, 16], causal = true",
            'model = "llama", batch = 1',
            "takes prompt_tokens, train_tokens or both",
        ),
        ("[g]\n", "", "c: expected a [group]"),
        ("[g]", 'suite = ["h"]\n[g]', "suite: unknown group 'h'"),
        ("[g]", ONE_CASE.replace("[g]", "[h]") + "[g]", "the case c is in both h and g"),
        ("}", "", "line 2"),
        (ONE_CASE, "", "it holds no cases"),
    ],
)
def test_a_bad_file_names_itself_and_the_cause(tmp_path, old, new, message):
    with pytest.raises(UsageError, match=rf"w\.toml: .*{re.escape(message)}"):
        loaded(tmp_path, ONE_CASE.replace(old, new))


def test_utf16_is_refused_with_the_fix(tmp_path):
    with pytest.raises(UsageError, match="save it as UTF-8"):
        loaded(tmp_path, ONE_CASE.encode("utf-16"))


def test_selection_follows_the_order_given():
    chosen = select_cases(load(), ["swin-49", "BLOCK1*"], ["host", "patterns"])
    names = ["swin-49", "block16-4k", "block128-32k", "tiny-call", "bigbird-4k", "longformer-16k"]
    assert [case.name for case in chosen] == names
    assert len(select_cases(load(), ["swin-49"], ["suite"])) == 30


def test_drawn_cases_follow_the_seed_alone():
    cases = drawn_cases(30, 7)
    assert cases == drawn_cases(40, 7)[:30]
    assert not {case.name for case in cases} & {case.name for case in drawn_cases(30, 8)}
    assert len({case.name.split("-")[1] for case in cases}) == 11


@pytest.mark.parametrize("small", [False, True])
def test_every_drawn_case_is_valid_and_of_a_modest_size(small):
    for case in drawn_cases(MAX_DRAWN, 1, small=small):
        batch, heads, kv_heads, q_len, kv_len, head_dim = case.spec.shape
        assert batch * max(heads * q_len, kv_heads * kv_len) * head_dim <= 2**29


def test_a_misspelt_case_gets_the_nearest():
    with pytest.raises(UsageError, match="Did you mean 'swin-49'"):
        select_cases(load(), ["swin49"], [])
