"""Sweeps: their axes, their failures, and their executors."""

import io
import itertools
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

import etvk_lab as lab
from etvk_lab.gpu.device import live_objects
from etvk_lab.measure.noise import Samples


def scaled(S, width=8):
    graph = lab.Graph()
    graph.output(graph.op("mul", graph.input("x", (S, width)), 3.0))
    return graph


def cached():
    graph = lab.Graph()
    x = graph.input("x", (1, lab.Dim("S", max=4), 1, 4))
    graph.op("update_cache", x, graph.state("cache", (1, 8, 1, 4)), graph.scalar("pos"))
    graph.output(graph.op("mul", x, 3.0))
    return graph


def test_a_row_for_each_point_in_order():
    table = lab.sweep(scaled, S=[1, 300], storage=["buffer", "texture"], align=[None, 4], width=8)
    assert list(table.columns[:5]) == ["S", "storage", "align", "width", "gpu_ms"]
    assert table["S"].tolist() == [1] * 4 + [300] * 4
    assert table["align"].tolist() == [None, 4] * 4
    assert table["error"].isna().all() and (table["cpu_nodes"] == 0).all()
    assert (table[["gpu_ms", "wall_ms"]] > 0).all(axis=None)
    with lab.compile(scaled(300), storage="texture") as program:
        assert table["peak_bytes"].iloc[-1] == program.memory.peak_bytes
        assert set(table["device"]) == {program.device}


def test_dims_and_scalars_share_a_program_which_is_then_freed():
    built = []

    def build():
        built.append(cached())
        return built[-1]

    before = live_objects["Memory"]
    table = lab.sweep(build, S=[1, 4], pos=[0, 4], reuse_memory=[True, False])
    assert table["error"].isna().all()
    assert len(built) == 3  # one to learn the graph's dims, and one for each value of the option
    assert live_objects["Memory"] <= before


def test_a_failed_point_is_a_row_with_its_reason():
    table = lab.sweep(cached(), S=[4, 5], pos=[5, 0]).set_index(["S", "pos"])
    assert "passes the 8 rows" in table["error"][4, 5]
    assert "from 1 to 4" in table["error"][5, 0]
    assert table["gpu_ms"].notna().tolist() == [False, True, False, False]
    assert table["device"].notna().all()
    table = lab.sweep(lambda S: scaled(4 // S), S=[0, 4], storage=["buffer", "textur"])
    assert "ZeroDivisionError" in table["error"][0] and "'texture'" in table["error"][3]
    assert "must return a lab.Graph" in lab.sweep(lambda: None)["error"][0]


def test_points_are_timed_in_turn_so_that_drift_affects_them_alike(monkeypatch):
    clock, order = itertools.count(1), []

    def drifting(program, *inputs):
        order.append(program.options.storage[0])
        now = np.array([float(next(clock))])
        return Samples(now, now, 1)

    monkeypatch.setattr(lab.Program, "samples", drifting)
    table = lab.sweep(scaled(2), storage=["buffer", "texture"])
    assert "".join(order) == "bttbbttb"
    assert table["gpu_ms"].tolist() == [4.5, 4.5] and table["gpu_spread_ms"].min() > 1


def test_a_wrong_result_is_not_timed():
    graph = lab.Graph()
    graph.output(graph.op("mul", graph.input("x", (64,)), 1e6, name="large"))
    table = lab.sweep(graph, precision=[None, "fp16"])
    assert table["gpu_ms"].notna().tolist() == [True, False]
    assert "large" in table["error"][1] and "fp16" in table["error"][1]


@pytest.mark.parametrize(
    ("build", "axes", "message"),
    [
        (scaled, {"S": [1], "storge": ["buffer"]}, "Did you mean 'storage'"),
        (scaled, {"S": [1], "widht": [4]}, "Did you mean 'width'"),
        (cached(), {"poss": [1]}, "Did you mean 'pos'"),
        (scaled, {"s": [1]}, "needs 'S'"),
        (scaled, {"S": []}, "no values"),
        (scaled, {"S": [1], "error": [1]}, "column of the result"),
        (scaled, {"S": [1], "executor": 2}, "concurrent.futures"),
        (torch.nn.ReLU(), {}, "lab.trace"),
    ],
)
def test_a_mistake_is_refused_at_once(build, axes, message):
    with pytest.raises(lab.LabError, match=message):
        lab.sweep(build, **axes)


def test_an_interrupt_keeps_the_finished_rows():
    def build(S):
        if S == 2:
            raise KeyboardInterrupt
        return scaled(S)

    with pytest.warns(UserWarning, match="after 1 of 3"):
        table = lab.sweep(build, S=[1, 2, 3])
    assert table["gpu_ms"].notna().tolist() == [True, False, False]
    assert "interrupted" in table["error"][2]


def test_an_interrupt_keeps_an_executors_finished_rows():
    def build(S):
        if S == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return scaled(S)

    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="interrupted"):
        table = lab.sweep(build, S=range(1, 40), executor=pool)
    assert table["gpu_ms"][0] > 0 and "interrupted" in table["error"].iloc[-1]


def test_a_table_plots_after_a_trip_through_csv():
    table = lab.sweep(cached(), S=[1, 4, 5], pos=0, align=[None, 4])
    other = pd.read_csv(io.StringIO(table.to_csv(index=False))).assign(device="Another GPU")
    here, there = lab.plot_sweep([table, other]).axes
    assert there.get_title("left") == "Another GPU"
    assert [t.get_text() for t in there.get_legend().get_texts()] == ["align=None", "align=4"]
    assert "2 points failed" in here.get_xlabel()


@pytest.mark.slow
def test_a_process_pool_takes_graphs_and_closures_and_may_crash():
    def build(S):
        if S == 3:
            os._exit(1)
        graph = lab.Graph()
        graph.output(graph.op("mul", graph.input("x", (S, 8)), 3.0))
        return graph

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        whole = lab.sweep(cached(), S=[1, 4], pos=[0, 4], executor=pool)
        crashed = lab.sweep(build, S=[1, 2, 3, 4], executor=pool)
        refused = lab.sweep(build, S=[1], executor=pool)
    assert whole["error"].isna().all() and whole["device"].notna().all()
    assert crashed["gpu_ms"].notna().tolist() == [True, True, False, False]
    assert "BrokenProcessPool" in crashed["error"][2]
    assert "refused" in refused["error"][0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_says_to_use_spawn():
    lab.compile(scaled(1)).close()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert "spawn" in lab.sweep(scaled, S=[1], executor=pool)["error"][0]


@pytest.mark.slow
def test_a_dask_cluster_carries_on_after_a_crash(tmp_path):
    import dask
    from distributed import Client, LocalCluster

    def build(S):
        if S == 3 or (S == 2 and not (tmp_path / "crashed").exists()):
            (tmp_path / "crashed").touch()
            os._exit(1)
        graph = lab.Graph()
        graph.output(graph.op("mul", graph.input("x", (S, 8)), 3.0))
        return graph

    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    local["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        LocalCluster(n_workers=1, **local) as cluster,
        Client(cluster) as client,
    ):
        retried = lab.sweep(build, S=[1, 2], executor=client.get_executor())
        killed = lab.sweep(build, S=[3], executor=client.get_executor())
        after = lab.sweep(cached(), S=[1, 4], executor=client.get_executor())
    assert (tmp_path / "crashed").exists() and retried["error"].tolist() == [None, None]
    assert "KilledWorker" in killed["error"][0]
    assert after["error"].tolist() == [None, None] and after["device"].notna().all()
