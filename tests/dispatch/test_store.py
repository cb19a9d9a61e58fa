import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.contract import registry
from attn_dispatch.contract.machine import imagined, machine_of
from attn_dispatch.dispatch.store import FORMAT, Store, identity
from tests.oracle import formula
from tests.plugins import only, plugin
from tests.problems import qkv

CPU = machine_of(torch.device("cpu"))


def fill(folder, process):
    store = Store(folder, CPU)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: store.put(f"{process}/{n}", {"naive": n + 1.0}), range(24)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_processes_of_eight_threads_lose_nothing(tmp_path):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=fill, args=(tmp_path, p)) for p in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    store = Store(tmp_path, CPU)
    assert all(store.get(f"{p}/{n}") == {"naive": n + 1} for p in range(8) for n in range(24))
    assert json.loads(store.path.read_text())["format"] == FORMAT


def test_eight_threads_measure_side_by_side(empty_cache):
    plugin("first")
    plugin("second")
    only("first", "second")
    problems = [qkv((1, heads, 16, 8)) for heads in range(1, 9)]
    with ThreadPoolExecutor(8) as threads:
        outputs = list(threads.map(lambda tensors: ad.attention(*tensors), problems))
    torch.testing.assert_close(outputs, [formula(*tensors) for tensors in problems])
    only("first", "second")
    assert {ad.explain(*tensors).because for tensors in problems} == {"measured"}


def test_another_gpu_has_figures_of_its_own(tmp_path):
    Store(tmp_path, imagined("sm80")).put("entry", {"cudnn": 1.0})
    assert Store(tmp_path, imagined("sm80")).get("entry")
    assert not Store(tmp_path, imagined("sm90")).get("entry")


DAMAGE = {
    "truncated": lambda text: text[: len(text) // 2],
    "empty": lambda text: "",
    "another shape": lambda text: "[1, 2]",
    "not times": lambda text: json.dumps({"format": FORMAT, "entries": {"a": {"naive": "fast"}}}),
    "nested without end": lambda text: "[" * 100_000,
    "another format": lambda text: json.dumps({"format": FORMAT + 1, "rows": []}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_foreign_file_costs_one_warning(empty_cache, caplog, damage):
    tensors = qkv()
    ad.attention(*tensors)
    (path,) = empty_cache.glob("*.json")
    damaged = DAMAGE[damage](path.read_text())
    path.write_text(damaged)
    ad.configure()
    for causal in (False, True):
        found = ad.attention(*tensors, is_causal=causal)
        torch.testing.assert_close(found, formula(*tensors, is_causal=causal))
    assert len(caplog.messages) == 1 and str(path) in caplog.text
    assert (path.read_text() == damaged) == (damage == "another format")


def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()  # root may write anywhere, but not below a file
    plugin("first")
    calls = plugin("second", delay=0.05)
    only("first", "second", cache_dir=tmp_path / "file" / "cache")
    for length in (16, 64):
        ad.attention(*qkv((1, 2, length, 8)))
    calls.clear()
    ad.attention(*qkv((1, 2, 60, 8)))
    assert not calls
    assert len(caplog.messages) == 1 and "cannot be written" in caplog.text


def write_store(folder, entries):
    path = Store(folder, CPU).path
    folder.mkdir(exist_ok=True)
    path.write_text(f'{{"format": 1, "machine": "any", "entries": {entries}}}')
    return path


@pytest.mark.parametrize(
    "number", [str(10**400), "9" * 5000, "1e308", "NaN", "-1", "0", "true", "null", "[1]"]
)
def test_an_entry_that_is_no_time_is_dropped_by_name_and_the_rest_are_kept(
    tmp_path, caplog, number
):
    write_store(tmp_path, f'{{"odd one": {{"a": {number}}}, "fine": {{"a": 0.5}}}}')
    store = Store(tmp_path, CPU)
    assert (store.get("odd one"), store.get("fine")) == ({}, {"a": 0.5})
    assert len(caplog.messages) == 1 and "odd one" in caplog.text


def test_a_store_of_the_first_release_opens_whole_but_naive_does_not_win(empty_cache, caplog):
    plugin("first")
    plugin("second")
    first, second, naive = (identity(registry.backends()[n]) for n in ("first", "second", "naive"))
    entries = {
        f"check {first}: float32 d8/8": {"passed": 1},
        "time: float32 d8/8 decode h2/2 1x16x16": {first: 3e-4, second: 2e-4, naive: 1e-5},
    }
    path = write_store(empty_cache, json.dumps(entries))
    only("first", "second", "naive")
    decision = ad.explain(*qkv((1, 2, 16, 8)))
    assert (decision.chosen, decision.eligible["second"]) == ("second", 2e-4)
    Store(empty_cache, CPU).put("new", {"a": 1.0})
    assert json.loads(path.read_text())["entries"] == entries | {"new": {"a": 1.0}}
    assert not caplog.messages
