"""Pretraining on a mixture of token files, which goes on exactly where it was stopped.

torchrun --nproc-per-node 2 pretraining.py FOLDER web.bin code.bin books.bin

Each file holds uint16 token ids, end to end.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import stoker

CONTEXT, WIDTH = 32, 16


class TinyModel(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens):
        causal = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.head(self.layer(self.embed(tokens), causal, is_causal=True))


def sequences(path):
    """Rows overlap by one token, so that every token but the file's first is a target once."""
    return stoker.open(path, dtype="uint16").window({"data": range(CONTEXT + 1)}, stride=CONTEXT)


def main(folder, files, weights, vocabulary, die_at):
    dist.init_process_group("gloo")
    table = stoker.mix([sequences(path) for path in files], weights).cast({"data": "int64"})
    loader = stoker.DataLoader(table, batch_size=8, shuffle=True, seed=0, shard="equal")
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(TinyModel(vocabulary))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    path, losses = folder / "checkpoint.pt", []
    if path.exists():
        saved = torch.load(path)
        losses = saved["losses"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    dist.barrier()  # all have read it before it is replaced

    for _ in range(loader.state_dict()["epoch"], 2):
        for batch in loader:
            inputs, targets = batch["data"][:, :-1], batch["data"][:, 1:]
            loss = nn.functional.cross_entropy(model(inputs).transpose(1, 2), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if dist.get_rank() == 0:  # the loader's state is the same on every rank
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({"losses": losses, **states}, folder / "partial.pt")
                os.replace(folder / "partial.pt", path)
                if len(losses) == die_at:
                    os._exit(1)
    if dist.get_rank() == 0:
        print(losses)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoint")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--weights", type=float, nargs="+", default=[0.6, 0.3, 0.1])
    parser.add_argument("--vocabulary", type=int, default=50_257)
    parser.add_argument("--die-at", type=int, help="a step after which to act out a pre-emption")
    main(**vars(parser.parse_args()))
