"""The tile sweep: its candidates, compiling them elsewhere, and its check and report."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest

from tests.backends.triton_cases import CAUSAL, Case, train_once
from tests.backends.triton_workers import interpreted

pytest.importorskip("triton")

from attn_dispatch.backends._runtime import launch
from attn_dispatch.backends._tiled.host import tiles
from attn_dispatch.backends._tiled.host.passes import TiledPlan
from attn_dispatch.backends._tiled.host.tiles import Tile, Tiles
from tools import sweep_tiles
from tools.sweep_tiles import Space, Subject

SMALL = Case((1, 1, 1, 32, 32, 16), options=CAUSAL, sm=86)


def subject_of(case):
    forward = TiledPlan.forward
    with mock.patch.object(TiledPlan, "forward", autospec=True, side_effect=forward) as spy:
        train_once(case)
    return Subject(*spy.call_args.args)


def test_candidates_are_of_the_usual_tiles_kind():
    usual = tiles._HOPPER[128].forward
    first, *others = Space().around(usual, None)
    assert first == usual and usual not in others
    assert {(tile.own, tile.registers) for tile in others} == {(64, 80), (64, 128), (128, 168)}
    assert all(tile.hopper and tile.tma_store and tile.warps == 4 for tile in others)
    assert {tile[:2] for tile in Space().around(Tile(32, 32, 4, 2), 32)} == {(32, 32)}


@pytest.mark.parametrize("sm", [86, 90])
def test_launches_compile_without_their_tensors(sm):
    with mock.patch.object(launch, "launch"):
        subject = subject_of(replace(SMALL, sm=sm))
    machine, launches = subject.plan._machine, subject.launches("forward", subject.plan._tiles[0])
    assert sweep_tiles.compile_launches(machine, launches) is None
    cramped = replace(machine, shared_memory=64)
    assert "bytes of shared memory" in sweep_tiles.compile_launches(cramped, launches)


def report_with_faults():
    """Tiles of 32 rows are said not to fit, and those with 32 columns write nothing."""
    subject, real = subject_of(SMALL), launch.launch

    def lazy(kernel, grid, variant, *arguments):
        if getattr(variant, "step", 0) != 32:
            real(kernel, grid, variant, *arguments)

    with (
        mock.patch.object(Subject, "launches", lambda self, kernel, tile: tile.own),
        mock.patch.object(
            sweep_tiles, "compile_launches", lambda _, own: "too large" if own == 32 else None
        ),
        mock.patch.object(launch, "launch", lazy),
        ThreadPoolExecutor(1) as pool,
    ):
        space = Space((16, 32), (16, 32), (4,), (1,))
        subject.plan._tiles = Tiles(*[Tile(64, 64, 4, 1)] * 3)
        return list(sweep_tiles.sweep(subject, ["forward", "key_grad"], space, pool, 0))


def test_only_right_candidates_are_timed_and_make_the_row():
    *lines, row = interpreted(report_with_faults)
    assert sum(" us " in line for line in lines) == 4
    assert sum("too large" in line for line in lines) == 4
    assert sum("Tile(16, 32, 4, 1)  wrong" in line for line in lines) == 2
    (best,) = eval(f"{{{row}}}", {"Tile": Tile, "Tiles": Tiles}).values()
    assert set(best) <= {Tile(64, 64, 4, 1), Tile(16, 16, 4, 1)}


def test_an_unknown_case_is_named(capsys):
    with pytest.raises(SystemExit):
        sweep_tiles.main(["lama-8k"])
    assert "lama-8k" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_command_prints_a_row(capsys):
    arguments = "causal-256 --own 128 --step 64 --warps 4 --stages 2 --jobs 1 --seconds 0"
    sweep_tiles.main(arguments.split())
    printed = capsys.readouterr().out
    assert printed.count(" us ") == 2 and "128: Tiles(Tile(" in printed
