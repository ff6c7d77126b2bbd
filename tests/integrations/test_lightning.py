"""Lightning in one process, resumed from each of its checkpoints."""

import lightning
import pytest
import torch

import stoker
from tests.support import counting


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.seen.append(batch["x"].tolist())
        return (self.weight - batch["x"].mean()) ** 2

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options", [{"seed": 0}, {"shard": "equal", "num_workers": 1}, {"num_batches": 4, "seed": 1}]
)
def test_every_checkpoint_resumes_exactly(tmp_path, options):
    table = counting(14).map(lambda row, rng: {"x": row["i"] + rng.random()}, rng=True)

    def fit(checkpoint=None, callbacks=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            callbacks=callbacks,
            enable_checkpointing=bool(callbacks),
            **quiet,
        )
        loaders = stoker.DataLoader(table, 4, True, **options), stoker.DataLoader(table, 7)
        trainer.fit(module := Module(), *loaders, ckpt_path=checkpoint)
        return module.seen

    saving = lightning.pytorch.callbacks.ModelCheckpoint
    whole = fit(
        callbacks=[
            saving(tmp_path, "in-{step}", every_n_train_steps=1, save_top_k=-1),
            saving(tmp_path, "after-{step}", save_top_k=-1),
        ]
    )
    found = {path.stem: fit(path) for path in tmp_path.glob("*.ckpt")}
    assert len(whole) == 12 and len(found) >= 12
    assert found == {name: whole[int(name.partition("=")[2]) :] for name in found}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stop", [2, 4, 6])
@pytest.mark.parametrize("options", [{"seed": 0}, {"shard": "equal", "num_batches": 4}, None])
def test_fabric_goes_on_from_a_restored_state(tmp_path, options, stop):
    fabric, table, path = lightning.Fabric(accelerator="cpu"), counting(16), tmp_path / "a.ckpt"

    def wrapped():
        own = {"sampler": torch.utils.data.DistributedSampler(table, 1, 0)}
        given = own if options is None else {"shuffle": True, **options}
        return fabric.setup_dataloaders(stoker.DataLoader(table, 4, **given))

    loader, whole = wrapped(), []
    for _ in range(3):
        for batch in loader:
            whole.append(batch["i"].tolist())
            if len(whole) == stop:
                fabric.save(path, {"loader": loader})
    fabric.load(path, {"loader": (loader := wrapped())})
    assert [batch["i"].tolist() for _ in range(stop // 4, 3) for batch in loader] == whole[stop:]
