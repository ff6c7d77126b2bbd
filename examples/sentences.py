"""Compressed JSON lines to padded ids: as a table with a true shuffle, and as a stream."""

import bz2
import json
import random
import tempfile

import stoker

VOCAB = ["<pad>", "<unk>", *(f"w{number}" for number in range(900))]


def cut_and_shuffle_tokens(row, rng):
    return {**row, "words": rng.permutation(row["words"][:64])}


with tempfile.TemporaryDirectory() as folder:
    for part in range(3):
        with bz2.open(f"{folder}/part{part}.jsonl.bz2", "wt") as file:
            for _ in range(1000):
                words = [f"w{random.randrange(1000)}" for _ in range(random.randrange(5, 100))]
                print(json.dumps({"words": words, "label": part}), file=file)

    table = stoker.open(f"{folder}/*.jsonl.bz2").lookup("words", VOCAB, unknown=1).cache()
    stream = stoker.stream(f"{folder}/*.jsonl.bz2").shuffle(1000).lookup("words", VOCAB, unknown=1)
    for rows in (table, stream):
        padded = rows.map(cut_and_shuffle_tokens, rng=True).pad("words", 64, mask="mask")
        loader = stoker.DataLoader(padded, batch_size=128, shuffle=rows is table)
        print(padded, sum(len(batch["label"]) for batch in loader), "records")
