"""Writes a small compressed HDF5 file, times both loaders on it, and trains a network from it."""

import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import nn

import stoker


def write(path, count=20_000):
    """Noisy images in which one row, the label, is brighter."""
    rng = np.random.default_rng(0)
    images = rng.integers(0, 64, (count, 16, 16), np.uint8)
    labels = rng.integers(0, 10, count)
    images[np.arange(count), labels] += 32
    with h5py.File(path, "w") as file:
        file.create_dataset("images", data=images, chunks=(64, 16, 16), compression="gzip")
        file["labels"] = labels


class Rows(torch.utils.data.Dataset):
    def __init__(self, file):
        self.images, self.labels = file["images"], file["labels"]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"images": self.images[index], "labels": self.labels[index]}


def rate(loader):
    start = time.perf_counter()
    return sum(len(batch["labels"]) for batch in loader) / (time.perf_counter() - start)


def fit(table):
    train, val = table.split([0.9, 0.1], seed=0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(3):
        for batch in stoker.DataLoader(train, batch_size=256, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["images"] / 96), batch["labels"]).backward()
            optimizer.step()
        with torch.no_grad():
            right = sum(
                (model(batch["images"] / 96).argmax(1) == batch["labels"]).sum().item()
                for batch in stoker.DataLoader(val, batch_size=256)
            )
        print(f"epoch {epoch}: validation accuracy {right / len(val):.1%}")


def compare(path):
    with h5py.File(path) as file:
        stock = rate(torch.utils.data.DataLoader(Rows(file), batch_size=256, shuffle=True))
    loader = stoker.DataLoader(stoker.open(path), batch_size=256, shuffle=True)
    print(f"PyTorch's loader over h5py: {stock:12,.0f} rows/s")
    print(f"Stoker, first epoch:        {rate(loader):12,.0f} rows/s")
    print(f"Stoker, later epochs:       {rate(loader):12,.0f} rows/s")


def main(path):
    write(path)
    table = stoker.open(path)
    print(table)
    fit(table)
    compare(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "demo.h5")
