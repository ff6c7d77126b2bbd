"""A job that goes on exactly where it was stopped: torchrun --nproc-per-node 2 resume.py FOLDER."""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import stoker


def add_noise(row, rng):
    return {**row, "x": row["x"] + rng.normal(0, 0.1, 4).astype(np.float32)}


def main(folder, die_at):
    dist.init_process_group("gloo")
    x = np.random.default_rng(0).normal(size=(250, 4)).astype(np.float32)
    table = stoker.open({"x": x, "y": x.sum(1, keepdims=True)}).map(add_noise, rng=True)
    loader = stoker.DataLoader(table, batch_size=8, shuffle=True, seed=0, shard="equal")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    path = folder / "checkpoint.pt"
    step = 0
    if path.exists():
        saved = torch.load(path)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    dist.barrier()  # all have read it before it is replaced

    for _ in range(loader.state_dict()["epoch"], 3):
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
            optimizer.step()
            step += 1
            if dist.get_rank() == 0:  # the loader's state is the same on every rank
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({"step": step, **states}, folder / "partial.pt")
                os.replace(folder / "partial.pt", path)
                if step == die_at:
                    os._exit(1)
    if dist.get_rank() == 0:
        print(step, "steps, weights", model.module.weight.tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoint")
    parser.add_argument("--die-at", type=int, help="a step after which to act out a pre-emption")
    main(**vars(parser.parse_args()))
