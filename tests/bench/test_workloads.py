import re

import pytest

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


def test_a_misspelt_case_gets_the_nearest():
    with pytest.raises(UsageError, match="Did you mean 'swin-49'"):
        select_cases(load(), ["swin49"], [])
