"""How many ranks share this machine, from what their launcher has put in the environment."""

import functools
import os
import re
import sys

_LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",  # torchrun, Accelerate, DeepSpeed
    "OMPI_COMM_WORLD_LOCAL_SIZE",  # Open MPI
    "MPI_LOCALNRANKS",  # MPICH, Intel MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",  # MVAPICH
    "PMI_LOCAL_SIZE",  # Cray
)


def local_ranks() -> int:
    """Return the number of training processes on this machine."""
    for name in _LOCAL_SIZE_VARIABLES:
        if count := _env_int(name):
            return count
    # SLURM may have started one task, which has then started the ranks.
    return max(_slurm_tasks(), _estimate_local_ranks())


def _env_int(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdigit() else 0


def _slurm_tasks() -> int:
    environ = os.environ
    if environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in environ:
        return 1  # sbatch describes the whole job to its script, which is one process
    spec = environ.get("SLURM_STEP_TASKS_PER_NODE") or environ.get("SLURM_TASKS_PER_NODE")
    if spec and ("SLURM_PROCID" in environ or "SLURM_LOCALID" in environ):
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", spec)  # "4(x2),3" is 4, 4 and 3 tasks
        nodes = [int(tasks) for tasks, times in runs for _ in range(int(times or 1))]
        return nodes[min(_env_int("SLURM_NODEID"), len(nodes) - 1)] if nodes else 1
    return _env_int("SLURM_NTASKS_PER_NODE") or 1


def _estimate_local_ranks() -> int:
    """Estimate the local ranks from the world size.

    Lightning and `torch.multiprocessing.spawn` say only how many ranks there are in all. If the
    master is this machine's loopback address, all are local. Otherwise assume one for each GPU.
    """
    address = os.environ.get("MASTER_ADDR", "")
    if not address and "LOCAL_RANK" not in os.environ:
        return 1
    distributed = sys.modules.get("torch.distributed")
    joined = distributed and distributed.is_available() and distributed.is_initialized()
    world = distributed.get_world_size() if distributed and joined else _env_int("WORLD_SIZE")
    if address in ("", "localhost", "::1") or address.startswith("127."):
        return world
    return min(world, max(_gpus(), _env_int("LOCAL_RANK") + 1))


@functools.cache
def _gpus() -> int:
    """Count the GPUs. Torch does that through NVML, which leaves CUDA usable in forks."""
    return int(sys.modules["torch"].cuda.device_count()) if "torch" in sys.modules else 0
