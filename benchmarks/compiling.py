"""CPU seconds to the first batch with no kernel compiled: python -m benchmarks.compiling."""

import json
import os
import tempfile
import time
from contextlib import chdir


def main():
    import h5py
    import numpy as np
    import torch
    from PIL import Image
    from torchvision import transforms

    import stoker

    with h5py.File("a.h5", "w") as file:
        file["plain"] = np.zeros((999, 99))
        file.create_dataset("gzip", data=np.zeros((999, 99)), compression="gzip")
    for number in range(9):
        torch.save(torch.ones(3), f"{number}.pt")
        Image.new("RGB", (60, 50)).save(f"{number}.jpg")
    with open("a.jsonl", "w") as file:
        file.write('{"words": ["a", "b"]}\n' * 99)
    augment = transforms.Compose([transforms.RandomResizedCrop(9), transforms.ToTensor()])
    kinds = {  # each also uses what the earlier ones have compiled
        "plain arrays": lambda: stoker.open("a.h5", "plain"),
        "gzip": lambda: stoker.open("a.h5", "gzip"),
        ".pt files": lambda: stoker.open("*.pt"),
        "JSON Lines": lambda: stoker.open("a.jsonl").lookup("words", ["a", "b"]).pad("words"),
        "photos": lambda: stoker.open("*.jpg").transform("image", augment),
    }
    seconds = {}
    for kind, make in kinds.items():
        began = time.process_time()
        next(iter(stoker.DataLoader(make(), 4, shuffle=True)))
        seconds[kind] = round(time.process_time() - began, 1)
    print(json.dumps(seconds))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["NUMBA_CACHE_DIR"] = folder
        main()
