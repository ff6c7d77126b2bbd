"""The Hugging Face Trainer and tokenizers, with tiny models that are initialised at random."""

import json
import runpy

import datasets
import numpy as np
import pytest
import torch
import transformers

import stoker
from stoker.steps.stored import Stored
from tests.integrations.helpers import WORDS, Trainer, make_tokenizer
from tests.support import ROOT, documents, run_script

LENGTHS = np.random.default_rng(0).integers(2, 12, 37)
pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory'")


class Recorder(torch.nn.Module):
    """Notes each batch's first tokens, which tell its rows apart, and predicts them."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, input_ids, labels=None, attention_mask=None):
        self.seen.append(input_ids[:, 0].tolist())
        self.last = input_ids, labels, attention_mask
        return {"loss": (self.weight - input_ids.float().mean()) ** 2, "logits": input_ids[:, 0]}


def trainer(folder, dataset, collator=None, **options):
    options = {"num_train_epochs": 2, "save_steps": 2, "disable_tqdm": True} | options
    args = transformers.TrainingArguments(folder, per_device_train_batch_size=4, **options)
    return Trainer(Recorder(), args, collator, dataset)


def table():
    chosen = documents(LENGTHS).select({"input_ids": "ids", "labels": "ids", "unused": "_index"})
    return chosen.cast({"input_ids": "uint16"})


@pytest.mark.parametrize("kind", ["random", "sequential", "group_by_length", "stream", "dataset"])
def test_a_checkpoint_resumes_on_the_same_rows(tmp_path, monkeypatch, kind):
    data, collator = table().pad(["input_ids", "labels"]), None
    options = {"gradient_accumulation_steps": 3, "data_seed": 5}
    if kind == "stream":
        lines = (json.dumps({"input_ids": [n, n]}) for n in range(37))
        (tmp_path / "a.jsonl").write_text("\n".join(lines))
        data, options["max_steps"] = stoker.stream(tmp_path / "a.jsonl").shuffle(9), 8
    elif kind == "dataset":
        data = datasets.Dataset.from_list(
            [{"input_ids": [n] * (n % 3 + 1), "x": 0} for n in range(37)]
        )
        collator = transformers.DataCollatorWithPadding(make_tokenizer())
    else:
        options["train_sampling_strategy"] = kind
    (whole := trainer(tmp_path, data, collator, **options)).train()
    seen = whole.model.seen
    assert kind == "stream" or len({row for batch in seen[:10] for row in batch}) == 37
    assert (seen[:10] == seen[10:]) == (kind == "sequential")
    for step in (2, 4, 6):
        resumed, rows, read = trainer(tmp_path / "b", data, collator, **options), [], Stored.read
        loader = resumed.get_train_dataloader()
        with monkeypatch.context() as patch:
            patch.setattr(resumed, "get_train_dataloader", lambda loader=loader: loader)
            patch.setattr(Stored, "read", lambda s, r, x=rows, f=read: x.extend(r.rows) or f(s, r))
            resumed.train(str(tmp_path / f"checkpoint-{step}"))
        done = 3 * step if kind == "stream" or step < 4 else 10 + 3 * (step - 4)
        assert resumed.model.seen == seen[done:] and resumed.model.weight == whole.model.weight
        if kind == "random":  # no row is read only to be skipped
            assert len(rows) == sum(map(len, seen[done:]))


class ByHand(transformers.Trainer):
    """A released way to use the Trainer without the mixin."""

    def get_train_dataloader(self):
        size, seed = self.args.train_batch_size, self.args.seed
        loader = stoker.DataLoader(self.train_dataset, size, shuffle=True, seed=seed)
        return self.accelerator.prepare(loader)

    def get_resumed_dataloader(self, loader, batches):
        rows = batches * loader.batch_size * self.args.world_size
        place = {"epoch": self.state.global_step // len(loader), "batch": batches}
        loader.load_state_dict(loader.state_dict() | place | {"position": rows})
        return loader


def test_a_trainer_without_the_mixin_resumes_too(tmp_path):
    data, args = table().select("input_ids").pad("input_ids"), trainer(tmp_path, None).args
    whole, resumed = (ByHand(Recorder(), args, train_dataset=data) for _ in range(2))
    whole.train(), resumed.train(str(tmp_path / "checkpoint-12"))
    assert resumed.model.seen == whole.model.seen[12:]


def test_the_collator_and_the_arguments_are_honoured(tmp_path):
    collator = transformers.DataCollatorForSeq2Seq(make_tokenizer())
    options = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}
    own = trainer(tmp_path, table(), collator, dataloader_drop_last=True, **options)
    own.train()
    ids, labels, mask = own.model.last
    assert len(own.model.seen) == 18 and ids.dtype == torch.int64
    assert torch.equal(labels, ids.masked_fill(mask == 0, -100))
    assert own.get_eval_dataloader(data := table()) is own.get_eval_dataloader(data)

    def first_batch(**options):
        return next(iter(trainer(tmp_path, table(), list, **options).get_train_dataloader()))

    assert list(first_batch()[0]) == ["input_ids", "labels"]
    rows = [
        [row["unused"] for row in first_batch(remove_unused_columns=False, **seeds)]
        for seeds in ({"seed": 1, "data_seed": 7}, {"seed": 2, "data_seed": 7}, {"data_seed": 8})
    ]
    assert rows[0] == rows[1] != rows[2]


def test_evaluation_and_prediction_keep_the_order(tmp_path):
    data = table().pad(["input_ids", "labels"], 12)
    own = trainer(tmp_path, data, train_sampling_strategy="group_by_length")
    assert own.predict(data).predictions.tolist() == data["input_ids"][:, 0].tolist()
    own.eval_dataset = {"a": data, "b": data.subset([0])}
    assert own.evaluate()["eval_b_loss"] == pytest.approx(data[0]["input_ids"].mean() ** 2)


def test_a_sampler_of_the_users_own_is_left_to_the_trainer(tmp_path):
    class Backwards(Trainer):
        def _get_train_sampler(self, dataset):
            return range(len(dataset))[::-1]

    args = trainer(tmp_path, None).args
    own = Backwards(Recorder(), args, train_dataset=[{"input_ids": [n]} for n in range(5)])
    assert next(iter(own.get_train_dataloader()))["input_ids"].ravel().tolist() == [4, 3, 2, 1]


def test_the_chat_example_gives_packed_rows_the_loss_of_their_documents(tmp_path):
    rng = np.random.default_rng(0)
    with open(path := tmp_path / "chats.jsonl", "w") as file:
        for number in range(24):
            roles = ["assistant", "user", "assistant"][number % 2 :]
            said = [" ".join(rng.choice(WORDS[4:], rng.integers(1, 6))) for _ in roles]
            messages = [{"role": r, "content": c} for r, c in zip(roles, said, strict=True)]
            print(json.dumps({"messages": messages}), file=file)
    (tokenizer := make_tokenizer()).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=11, num_hidden_layers=2, initializer_range=0.5, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    example = runpy.run_path(ROOT / "examples/chats.py")
    done = example["main"](path, tmp_path, tmp_path / "out", 48)
    [packed] = done.get_train_dataloader()
    apart = example["tokenized"](path, tokenizer)
    apart = apart.pad(["input_ids", "labels"], mask="attention_mask")
    [unpacked] = stoker.DataLoader(apart, 24)
    assert done.state.global_step == 1 and len(packed["input_ids"]) <= 8
    torch.testing.assert_close(done.model(**packed).loss, done.model(**unpacked).loss)


@pytest.mark.slow
def test_tokenizing_is_done_once_for_each_tokenizer(tmp_path, caplog):
    (path := tmp_path / "a.txt").write_text("a b c\nnew d\n" * 300)
    make_tokenizer().save_pretrained(tmp_path)
    code = """
        import sys, stoker
        assert stoker.TrainerMixin and "transformers" not in sys.modules
        import transformers
        tokenizer = transformers.AutoTokenizer.from_pretrained(".")
        tokenizer("what came before does not matter", truncation=True, max_length=2)
        table = stoker.open("a.txt").map(lambda batch: tokenizer(batch["text"]), batched=True)
        print(table.cache(disk=True)._step._key)
    """
    keys, tokenizer = set(), transformers.AutoTokenizer.from_pretrained(tmp_path)
    printed = {run_script(tmp_path, code.replace("=2", f"={n}")).stdout for n in (2, 3)}
    assert len(printed) == 1 and printed != {"None\n"}

    def cached(function):
        found = stoker.open(path).map(function, batched=True).cache(disk=True)
        keys.add(found._step._key)
        return found[1]["input_ids"].tolist()

    def tokenize(batch):
        return tokenizer(batch["text"], truncation=True, max_length=2)

    assert cached(tokenize) == cached(tokenize) == [0, 7] and len(keys) == 1
    tokenizer.add_tokens(["new"])
    assert cached(tokenize) == [11, 7] and "cannot tell" not in caplog.text
    tokenizer.truncation_side = "left"
    cached(tokenize)
    assert len(keys) == 3
    cached(lambda batch: {"input_ids": [tokenizer._tokenizer.encode(t).ids for t in batch["text"]]})
    assert None in keys
