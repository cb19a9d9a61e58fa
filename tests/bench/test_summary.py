import pytest

from attn_dispatch.bench import figures, results, summary
from attn_dispatch.bench.results import Result, Timing
from attn_dispatch.bench.workloads import UsageError
from attn_dispatch.cli.conclusions import summary_text


def result(case, walls, group="g", in_suite=True, wrong=(), length=8):
    kinds = {"attention": "attention", "naive": "backend", "flash_attn4": "backend"}
    timings = [
        Timing(
            contender=name,
            kind=kinds.get(name, "peer"),
            status="wrong" if name in wrong else "ok",
            wall=wall,
            kernel=wall / 2,
        )
        for name, wall in walls.items()
    ]
    spec = {"shape": [1, 1, 1, length, length, 8]}
    where = {"case": case, "group": group, "in_suite": in_suite}
    return Result(**where, spec=spec, mode="forward", timings=timings)


def test_means_count_only_the_cases_that_both_sides_ran():
    means = summary.group_means(
        [
            result("a", {"attention": 1, "sdpa": 3, "flex": 2}),
            result("b", {"attention": 1, "flex": 8}),
            result("c", {"attention": 1, "sdpa": 100}, group="extra", in_suite=False),
        ]
    )
    assert [(row.group, row.cases) for row in means] == [("g", 2), ("extra", 1), ("suite", 2)]
    suite = means[-1].means
    assert (suite["best_peer_kernel"].ratio, suite["best_peer_kernel"].cases) == (
        pytest.approx(4),
        2,
    )
    assert (suite["sdpa_wall"].ratio, suite["sdpa_wall"].cases) == (pytest.approx(3), 1)


def test_a_wrong_result_is_never_ranked():
    walls = {"attention": 2, "naive": 0.1, "sdpa": 4, "flex": 1}
    peer_wrong = result("a", walls, wrong=["flex"])
    assert summary.speedup(peer_wrong, summary.best_peer, "wall") == 2
    assert not peer_wrong.at_fault
    assert result("a", walls, wrong=["naive"]).at_fault


@pytest.mark.parametrize(
    ("ours", "theirs", "behind"), [(1.04, 1, False), (1.06, 1, True), (29e-6, 20e-6, False)]
)
def test_behind_means_over_five_percent_and_over_ten_microseconds(ours, theirs, behind):
    timed = result("a", {"attention": ours, "sdpa": theirs})
    assert summary.is_behind(timed, summary.default_sdpa) is behind


def test_without_optional_packages_the_next_choice_stands_in():
    timed = result("a", {"attention": 1, "flash_attn4": 1, "naive": 3, "fa4": 1.5, "sdpa": 6})
    timed.ranking = ["flash_attn4", "naive"]
    for timing, estimate in zip(timed.timings, (None, 1, 2, None, None), strict=True):
        timing.optional, timing.estimate = timing.contender in ("flash_attn4", "fa4"), estimate
    plain = timed.without_optional()
    assert (timed.chosen_untuned, plain.chosen_untuned) == ("flash_attn4", "naive")
    assert (plain.chosen, summary.speedup(plain, summary.best_peer, "wall")) == ("naive", 2)
    timed.ranking.reverse()
    assert timed.without_optional().seconds("attention", "wall") == 1


def test_growth_pairs_cases_with_as_many_live_keys_in_a_row():
    short, long, denser = (result(f"n{n}", {"attention": n**2}, length=n) for n in (8, 80, 800))
    for timed, density in ((short, 0.5), (long, 0.05), (denser, 0.5)):
        timed.spec["density"] = density
        timed.timings[0].peak_bytes = timed.spec["shape"][4]
    (growth,) = summary.growths([long, denser, short])
    assert (growth.longest, growth.length, growth.time, growth.memory) == ("n80", 10, 100, 10)


def test_estimates_are_compared_with_wall_times():
    timed = [result(case, {"naive": wall}) for case, wall in (("a", 1), ("b", 16))]
    for each in timed:
        each.timings[0].estimate = 2
    (fit,) = summary.estimate_fits(timed)
    assert (fit.mean.ratio, fit.lowest, fit.highest) == (pytest.approx(2), (0.5, "a"), (8, "b"))


def test_the_summary_ranks_by_the_floor_and_counts_a_models_weights():
    near, far = (result(case, {"attention": 2}) for case in ("near", "far"))
    near.floor, near.memory_bound, far.floor = 0.8, True, 0.1
    model = result("m", {"attention": 1, "eager": 3})
    model.mode, model.held_bytes = "train-seen", 2**30
    model.timings[0].peak_bytes, model.timings[1].peak_bytes = 2**30, 7 * 2**30
    text = " ".join(summary_text([near, far, model]).split())
    assert "far forward 100.000 ms operations 10.00x 20.00x near forward 800.000 ms bytes" in text
    assert "near forward 40% 80% far" in text
    assert "m train-seen 1.00 s 2.0 eager 3.00 s 8.0 3.00x 25%" in text


def test_rates_count_live_work_and_the_backward_pass_by_itself():
    forward, both = result("a", {"attention": 2}), result("a", {"attention": 8})
    forward.operations, both.operations, both.mode = 8e12, 26e12, "backward"
    first, second = figures.rates([forward, both])
    assert (first.flops, first.backward_flops) == ({"wall": 4e12, "kernel": 8e12}, {})
    assert second.backward_flops == {"wall": 3e12, "kernel": 6e12}
    assert "a backward 3.25 6.5 3 6" in " ".join(summary_text([forward, both]).split())


def test_each_rival_has_a_ratio_or_a_reason_and_losses_are_listed():
    walls = {"attention": 2, "attention_built_in": 1.6, "flex": 3, "flex_flash": 1, "sdpa": 1.97}
    right, wrong = (result(case, walls, wrong=[case]) for case in ("right", "flex_flash"))
    for timed in (right, wrong):
        timed.spec["mod"], timed.timings[1].kind = "causal", "twin"
    wrong.timings[3].note = "dq is off"
    text = " ".join(summary_text([right, wrong]).split())
    assert "right forward attention_built_in 1.60 s 0.80x 0.80x 1.25x" in text
    assert "flex_flash was wrong (dq is off): flex_flash forward" in text
    assert "1 of 2 under 0.98x the speed of the best peer: right forward (0.500x)" in text
    assert "1 of 2 under 1.00x the speed of FlexAttention, with a function: right" in text
    means = summary.group_means([right, wrong])[0]
    assert means.means["flex_wall"].ratio == pytest.approx(0.75**0.5)
    assert means.lowest == (0.5, "right")


def test_a_later_saved_result_replaces_an_earlier_one(tmp_path):
    saved = [result("a", {"sdpa": 1}), result("b", {"sdpa": 2}), result("a", {"sdpa": 3})]
    path = tmp_path / "r.jsonl"
    path.write_text("\r\n".join(r.model_dump_json() for r in saved), encoding="utf-8-sig")
    assert results.read([path]) == saved[1:]


def test_a_damaged_results_file_names_the_line(tmp_path):
    path = tmp_path / "r.jsonl"
    path.write_text(result("a", {}).model_dump_json() + '\n{"record": "res')
    with pytest.raises(UsageError, match=r"r\.jsonl:2: not a line"):
        results.read([path])


def test_pictures(tmp_path):
    pytest.importorskip("matplotlib")
    from attn_dispatch.bench import plot

    timed = [result(f"${n}^$", {"attention": n, "sdpa": 2 * n}, length=n) for n in (64, 8, 16)]
    pictures = plot.draw(timed, "a card", tmp_path / "new")
    assert [path.name for path in pictures] == ["speedup.png", "lengths.png"]
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in pictures)
