import pytest
import torch

import torchshare
from torchshare.distributed import per_host

from .node_program import ROWS
from .nodes import two_nodes
from .support import WAIT_S, wait_until


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """`seen(scene)` is what each rank that took part in a scene of node_program.py saw."""
    folder = tmp_path_factory.mktemp("nodes")
    with two_nodes(["-m", f"{__package__}.node_program", folder], ranks=(2, 1)) as (first, second):
        errors = second.communicate(timeout=WAIT_S)[1]
        # The first launcher itself would wait minutes for the one that was killed.
        wait_until(lambda: (folder / "0.ended").exists() or first.poll() is not None)
    ranks = [torch.load(path) for path in sorted(folder.glob("*.pt"))]
    assert len(ranks) == 3 and "node killed" in ranks[0], errors
    return lambda scene: [rank[scene] for rank in ranks if scene in rank]


@pytest.mark.slow
def test_build_runs_once_on_each_node_and_its_ranks_share_the_memory(seen):
    assert seen("per_host") == [
        (1, 0, [1, 1, 0], [5, 5, 1], True),
        (0, 0, [1, 1, 0], [5, 5, 1], True),
        (1, 1, [0, 0, 1], [1, 1, 5], True),
    ]


@pytest.mark.parametrize(
    ("scene", "text"),
    [
        ("build raises on node 0", "WorkerError: rank 0 raised ZeroDivisionError"),
        ("build raises on node 1", "WorkerError: rank 2 raised ZeroDivisionError"),
        ("result cannot be sent", "cannot pickle '_thread.lock'"),
        ("same host twice", "ValueError: The group has several ranks on one host"),
    ],
)
def test_every_rank_raises(seen, scene, text):
    assert [text in outcome for outcome in seen(scene)] == [True] * 3


def test_different_models_are_refused_on_both_hosts(seen):
    assert ["different models" in outcome for outcome in seen("different models")] == [True] * 2


def test_a_worker_that_raises_ends_the_call_on_both_hosts(seen):
    first, second = seen("worker raises")
    assert first.startswith("WorkerError: hogwild() failed on host 1")
    assert second.startswith("WorkerError: worker 0 raised ZeroDivisionError")


def test_a_monitor_that_raises_ends_the_call_on_both_hosts(seen):
    first, second = seen("monitor raises")
    assert first.startswith("ZeroDivisionError")
    assert second.startswith("WorkerError: hogwild() failed on host 0")


def test_a_stop_on_one_host_ends_the_run_on_both_with_the_same_weights(seen):
    (first_results, first), (second_results, second) = seen("monitor stops")
    assert first_results == second_results == ["stopped"]
    assert first.all() and torch.equal(first, second)


def test_unequal_hosts_end_with_identical_weights_and_have_learnt_both_halves(seen):
    (first_draws, first), (second_draws, second) = seen("halves")
    assert torch.equal(first, second)
    assert torch.equal(first.argmax(1), torch.arange(40) % 2)
    assert len({*first_draws, *second_draws}) == 4


def test_each_host_gets_the_mean_of_the_changes_while_its_workers_run(seen):
    for state, _ in seen("sums"):
        assert state["table.weight"][:6].eq(1).all() and not state["table.weight"][6:].any()
        assert state["dense"].tolist() == [4, 4, 0]
        assert state["edges"].tolist() == [[3, 0], [0, 3]]
        assert state["mask"].tolist() == [-torch.inf, 2]
        assert state["count"] == 15


def test_the_steps_of_a_host_count_in_full_once_the_other_has_ended(seen):
    assert seen("outlasts") == [1, 1]


def test_only_touched_rows_are_sent(seen):
    assert [0 < sent < ROWS * 16 * 4 / 10 for _, sent in seen("sums")] == [True] * 2


def test_killing_a_node_raises_on_the_other_within_the_time_out(seen):
    ((outcome, seconds),) = seen("node killed")
    assert outcome.startswith("WorkerError: Another host has died") and seconds < 60


def test_per_host_in_a_program_of_one_process():
    table = per_host(lambda: torch.arange(3))
    assert table.is_shared() and table.tolist() == [0, 1, 2]


def test_per_host_under_torchrun_needs_the_process_group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(torchshare.TorchShareError, match="init_process_group"):
        per_host(dict)
