"""Files of the release ad909469 open unchanged, and are used.

That release wrote the measurements and calls.toml when it ran program.py, and shipped configs/.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.bench import workloads
from attn_dispatch.bench.pattern import Pattern
from attn_dispatch.bench.recorded import problem_of
from attn_dispatch.contract.machine import machine_of
from attn_dispatch.dispatch import rank
from attn_dispatch.dispatch.buckets import bucket_of, kind_of
from attn_dispatch.dispatch.store import Store
from attn_dispatch.settings import config
from tests.problems import qkv
from tests.stored.program import calls

HELD = Path(__file__).with_name("ad909469")
(MEASUREMENTS,) = HELD.glob("measurements-*.json")
ENTRIES = json.loads(MEASUREMENTS.read_bytes())["entries"]
CPU = torch.device("cpu")


@pytest.fixture
def store(empty_cache):
    """The held file, as if this machine had written it."""
    empty_cache.mkdir()
    shutil.copy(MEASUREMENTS, Store(empty_cache, machine_of(CPU)).path)
    return Store(empty_cache, machine_of(CPU))


def test_the_same_machine_looks_for_the_same_file(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.11.0+cu130")
    machine = ad.Machine(device="cpu", name="x86_64 CPU (AVX2)")
    monkeypatch.setattr("attn_dispatch.dispatch.store.installed", lambda _: "0.1.0")
    assert Store(tmp_path, machine).path.name == MEASUREMENTS.name


def test_every_entry_is_read_and_outlives_a_new_one(store, caplog):
    assert {name: store.get(name) for name in ENTRIES} == ENTRIES
    store.put("new", {"passed": 1})
    assert json.loads(store.path.read_bytes())["entries"] == ENTRIES | {"new": {"passed": 1}}
    assert not caplog.messages


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="its digests are of 3.11's bytecode")
def test_nothing_is_checked_or_timed_again(store, monkeypatch):
    monkeypatch.setattr(rank, "check", lambda *_: pytest.fail("checked again"))
    with ad.record() as decisions:
        for tensors, options in calls():
            ad.attention(*tensors, **options)
    assert store.path.read_bytes() == MEASUREMENTS.read_bytes()
    by_entry = {f"time: {bucket_of(d.call, kind_of(d.call))}": d for d in decisions}
    for name in (name for name in ENTRIES if name.startswith("time: ")):
        times = {identity.partition("@")[0]: time for identity, time in ENTRIES[name].items()}
        del times["naive"]  # it is now the last resort, whatever its time
        decision = by_entry[name]
        assert (decision.because, decision.chosen) == ("measured", min(times, key=times.get))
        assert {backend: decision.eligible[backend] for backend in times} == times


def test_each_saved_case_makes_the_call_that_it_was_saved_from():
    cases = workloads.load(HELD / "calls.toml")
    for case, (tensors, options) in zip(cases, calls(), strict=True):
        made = problem_of(Pattern(case.spec, CPU), case.spec.train).explain().call
        wanted = ad.explain(*tensors, **options).call
        assert str(made) == str(wanted)
        for name in (
            "window",
            "softcap",
            "mask_shape",
            "sequences",
            "page_size",
            "block",
            "linear",
        ):
            assert getattr(made, name) == getattr(wanted, name), (case.name, name)


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("attn-dispatch", {"backend": (), "disable": (), "tune": "auto", "strict": False}),
        ("reproducible", {"tune": "off", "strict": True, "log": "info"}),
        ("rules", {"disable": ("xformers",)}),
    ],
)
def test_each_setting_comes_from_the_file(name, wanted):
    path = HELD / "configs" / f"{name}.toml"
    ad.configure(path)
    for key, value in wanted.items():
        settings = config.settings()
        assert (getattr(settings, key), settings.source(key)) == (value, f"{path}: {key}")


def test_each_rule_applies():
    ad.configure(HELD / "configs" / "rules.toml")
    half = {"device": "meta", "dtype": torch.float16}
    layout = ad.BlockSparse(torch.eye(2), 64)
    decisions = [
        ad.explain(*qkv((1, 2, 2048, 128), requires_grad=True, **half), gpu="sm90"),
        ad.explain(*qkv((1, 2, 1, 128), kv_len=512, **half), gpu="sm90"),
        ad.explain(*qkv((1, 2, 128, 64), **half), layout, gpu="sm75"),
    ]
    assert [(d.because, d.chosen) for d in decisions] == [
        ("rule", backend) for backend in ("cudnn", "triton_decode", "gather_sparse")
    ]
