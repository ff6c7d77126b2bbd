"""One .pt file an image, with labels looked up by id. It needs no workers, so no main guard."""

import tempfile

import torch

import stoker

with tempfile.TemporaryDirectory() as folder:
    labels = {number: number % 10 for number in range(2000)}
    for number, label in labels.items():
        torch.save(torch.rand(3, 32, 32) + label, f"{folder}/{number}.pt")

    table = stoker.open(folder).join({"y": labels}, on="_stem", key=int).as_tuple("data", "y")
    loader = stoker.DataLoader(table, batch_size=64, shuffle=True)
    for x, y in loader:
        assert torch.equal(x.mean((1, 2, 3)).long(), y)
    print(loader.explain(), loader.stats(), sep="\n")
