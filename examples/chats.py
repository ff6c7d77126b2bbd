"""Fine-tuning on packed chats under the Hugging Face Trainer: python chats.py CHATS.jsonl MODEL.

Each line is {"messages": [{"role": ..., "content": ...}, ...]}. The loss counts only what the
assistant says.
"""

import sys

import transformers

import stoker

IGNORED = -100  # a label that the loss leaves out


class Trainer(stoker.TrainerMixin, transformers.Trainer):
    pass


def tokenized(path, tokenizer):
    def tokenize(row):
        ids, labels, messages = [], [], row["messages"]
        for count, message in enumerate(messages, 1):
            so_far = tokenizer.apply_chat_template(messages[:count], return_dict=True)["input_ids"]
            new = so_far[len(ids) :]
            ids += new
            labels += new if message["role"] == "assistant" else [IGNORED] * len(new)
        return {"input_ids": ids, "labels": labels}

    return stoker.open(path, ["messages"]).map(tokenize).cache(disk=True)


def main(path, model_name, output="chat-model", length=1024):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    # With no cache and no attention mask, the model tells documents apart by their position_ids.
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, use_cache=False)
    pad_id = tokenizer.pad_token_id
    packed = tokenized(path, tokenizer).pack(["input_ids", "labels"], length, value=pad_id)
    args = transformers.TrainingArguments(output, num_train_epochs=1, report_to=[])
    trainer = Trainer(model, args, train_dataset=packed, processing_class=tokenizer)
    trainer.train()
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
