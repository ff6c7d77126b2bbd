"""Training jobs for real ranks: frameworks.py NAME FOLDER. Each runs whole, dies, or resumes."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch

import stoker

NAME, FOLDER, RANK = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"])
RESUMING = (FOLDER / "died").exists()
LENGTH, SIZE, EPOCHS, DEATH = 42, 4, 3, 8  # six steps an epoch, the last of them short


def noisy(row, rng):
    return {"x": np.float32([row["i"] / LENGTH + rng.random()]), "i": row["i"]}


TABLE = stoker.open({"i": np.arange(LENGTH)}).map(noisy, rng=True)


def note(name, value):
    with open(FOLDER / f"{name}.{RANK}.jsonl", "a") as file:
        print(json.dumps(value), file=file)


class Net(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.weight = run, torch.nn.Parameter(torch.zeros(1))

    def forward(self, x, i=None):
        note(self.run, x.flatten().tolist())
        note(f"{self.run}-rows", [] if i is None else i.tolist())
        loss = {"loss": ((x * self.weight - 1) ** 2).mean()}
        return loss if self.training else {"i": i}


def die_if_due(run, step):
    if run == "cut" and step == DEATH and not RESUMING:
        torch.distributed.barrier()
        (FOLDER / "died").touch()
        torch.distributed.barrier()
        os._exit(1)


def lightning(run):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(run)

        def on_train_batch_start(self, *_):
            die_if_due(run, self.global_step)

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def validation_step(self, batch):
            note("validated", batch["i"].tolist())

        def predict_step(self, batch):
            note(self.predicting, batch["i"].tolist())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        FOLDER / run, "{step}", every_n_train_steps=1, save_top_k=-1
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=EPOCHS, callbacks=[saving], **quiet
    )
    options = {"shard": {"shard": "equal"}, "seed": {"seed": 0}, "plain": {}}
    if NAME == "lightning-shard":  # the checkpoint holds one rank's seed, which outranks a new one
        torch.manual_seed(1 + RESUMING)
    loader = stoker.DataLoader(TABLE, SIZE, True, **options[NAME.partition("-")[2]])
    trainer.fit(
        module := Module(),
        loader,
        ckpt_path=FOLDER / run / f"step={DEATH}.ckpt" if RESUMING else None,
    )
    if RESUMING:
        odd = TABLE.subset(slice(41))
        trainer.validate(module, stoker.DataLoader(odd, SIZE, shard="exact"), verbose=False)
        for name, given in options.items():
            module.predicting = f"predicted-{name}"
            trainer.predict(module, stoker.DataLoader(odd, SIZE, **given))
        lists = stoker.open({"i": np.arange(41)}).map(
            lambda r: {**r, "t": [0] * (r["i"] % 9 + 1)}, ragged="t"
        )
        grouped = {"dataset": lists.pad("t"), "shuffle": True, "by_length": "t", "max_tokens": 30}
        module.predicting = "predicted-grouped"
        trainer.predict(module, stoker.DataLoader(**grouped))
        fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2)
        fabric.launch()
        for name, given in options.items():
            for batch in fabric.setup_dataloaders(stoker.DataLoader(TABLE, SIZE, True, **given)):
                note(f"fabric-{name}", batch["i"].tolist())
        for batch in fabric.setup_dataloaders(stoker.DataLoader(**grouped)):
            assert batch["t"].numel() <= 30
            note("fabric-grouped", batch["i"].tolist())
    return module.net


def accelerate(run):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    torch.manual_seed(RANK + 10 * RESUMING)  # the order must be rank 0's, and then the state's
    net, given = Net(run), stoker.DataLoader(TABLE, SIZE, True)
    model, optimizer, loader = accelerator.prepare(
        net, torch.optim.SGD(net.parameters(), 0.1), given
    )
    assert loader is given
    if RESUMING:
        accelerator.load_state(FOLDER / run)
    state = loader.state_dict()
    step = state["epoch"] * len(loader) + state["batch"]
    for _ in range(state["epoch"], EPOCHS):
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step(), optimizer.zero_grad()
            accelerator.save_state(FOLDER / run)
            die_if_due(run, step := step + 1)
    if RESUMING:
        for batch in accelerator.prepare(stoker.DataLoader(TABLE.subset(slice(43 - 8)), SIZE)):
            with accelerator.accumulate(model):
                note(
                    "gathered",
                    [
                        accelerator.gather_for_metrics(batch["i"]).tolist(),
                        accelerator.sync_gradients,
                    ],
                )
    return net


def trainer(run):
    import transformers

    class Trainer(stoker.TrainerMixin, transformers.Trainer):
        pass

    class Dying(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            die_if_due(run, state.global_step)

    arguments = transformers.TrainingArguments(
        FOLDER / run,
        use_cpu=True,
        ddp_backend="gloo",
        report_to="none",
        disable_tqdm=True,
        save_steps=DEATH,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=SIZE,
        learning_rate=0.1,
    )
    trainer = Trainer(net := Net(run), arguments, train_dataset=TABLE, callbacks=[Dying()])
    trainer.train(resume_from_checkpoint=RESUMING)
    if RESUMING:
        net.run = "unused"
        note("predicted", trainer.predict(TABLE.subset(slice(37))).predictions.tolist())
    return net


for run in ["cut"] if RESUMING else ["whole", "cut"]:
    note(f"{run}-weight", globals()[NAME.partition("-")[0]](run).weight.item())
if torch.distributed.is_initialized():  # else a thread of gloo's can abort the process at exit
    torch.distributed.destroy_process_group()
