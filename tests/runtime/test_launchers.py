"""Ranks under each launcher."""

import os
import sys

import pytest

from stoker.runtime import launchers, settings
from tests.support import run_script


@pytest.mark.parametrize(
    ("environment", "ranks"),
    [
        ("", 1),
        ("WORLD_SIZE=8 RANK=3", 1),
        ("LOCAL_WORLD_SIZE=4 WORLD_SIZE=8 LOCAL_RANK=0", 4),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=3", 3),
        ("MPI_LOCALNRANKS=6", 6),
        ("SLURM_NTASKS_PER_NODE=4", 4),
        ("SLURM_PROCID=8 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),3", 3),
        ("SLURM_PROCID=5 SLURM_NODEID=1 SLURM_TASKS_PER_NODE=4(x2),3", 4),
        ("SLURM_PROCID=0 SLURM_TASKS_PER_NODE=16 ENVIRONMENT=BATCH", 1),
        ("LOCAL_RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1", 2),
        ("LOCAL_RANK=1 WORLD_SIZE=32 NODE_RANK=2 MASTER_ADDR=node0", 8),
    ],
)
def test_local_ranks(monkeypatch, environment, ranks):
    whole = settings.memory()
    monkeypatch.setattr(launchers, "_gpus", lambda: 8)
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in environment.split()))
    assert (launchers.local_ranks(), settings.memory()) == (ranks, whole // ranks)


@pytest.mark.skipif(sys.platform != "linux", reason="imitates other systems on Linux")
@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
def test_lightnings_ranks_share_the_machine(tmp_path, strategy):
    code = f"""
        import lightning
        from stoker.runtime import settings
        whole = settings.memory()
        def report(fabric):
            fabric.print(round(whole / settings.memory()), flush=True)
        lightning.Fabric(accelerator="cpu", devices=2, strategy="{strategy}").launch(report)
    """
    assert run_script(tmp_path, code, env={"GLOO_SOCKET_IFNAME": "lo"}).stdout.split()[-1] == "2"
