"""A Hugging Face tokenizer in a batched map: python tokenizer.py TEXTS.jsonl [MODEL]."""

import sys

from transformers import AutoTokenizer

import stoker


def main(path, model="distilbert/distilbert-base-uncased"):
    tokenizer = AutoTokenizer.from_pretrained(model)

    def tokenize(batch):
        return {"input_ids": tokenizer(batch["text"], truncation=True, max_length=128)["input_ids"]}

    table = stoker.open(path, ["text"]).map(tokenize, batched=True).cache(disk=True)
    table = table.pad("input_ids", value=tokenizer.pad_token_id, mask="attention_mask")
    batch = next(iter(stoker.DataLoader(table, 32, shuffle=True, by_length="input_ids")))
    print({name: tuple(tensor.shape) for name, tensor in batch.items()})
    return batch


if __name__ == "__main__":
    main(*sys.argv[1:])
