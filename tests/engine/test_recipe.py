import signal
from types import SimpleNamespace

import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.engine import DefaultTrainer
from detectron2.utils.events import EventStorage

from erpn_d2.data import write_synthetic_dataset
from erpn_d2.engine import DatasetSource, RecipeMixin, Run, validation
from erpn_d2.solver import ClippedAdamW, WeightAveragingHook
from tests.engine.helpers import (
    TINY_ERPN_OVERRIDES,
    IterationCallback,
    load_metrics,
    load_weights,
    train_tiny_run,
)
from tests.helpers import build_small_config


def test_interrupted_adamw_run_ends_with_the_same_weights(tiny_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "_MIN_ITERATIONS", 0)
    overrides = {"SOLVER.OPTIMIZER": "ADAMW", "INPUT.JITTER": True, "SOLVER.WEIGHT_AVERAGING": 1.0}
    run = train_tiny_run(tiny_dataset, tmp_path / "whole", overrides, steps=10)
    interrupt = IterationCallback(5, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train_tiny_run(tiny_dataset, tmp_path / "parts", overrides, steps=10, observer=interrupt)
    resumed = train_tiny_run(tiny_dataset, tmp_path / "parts", overrides, steps=10, resume=True)
    torch.testing.assert_close(
        load_weights(resumed.folder), load_weights(run.folder), atol=0, rtol=0
    )
    assert sum("validation/AP" in record for record in load_metrics(run.folder)) == 5
    assert resumed.best_iteration == run.best_iteration is not None
    with pytest.raises(ValueError, match="Keep the optimizer"):
        train_tiny_run(tiny_dataset, run.folder, {"SOLVER.OPTIMIZER": "SGD"}, steps=11, resume=True)


def test_best_validation_weights_replace_the_last(tmp_path):
    model, run = torch.nn.Linear(1, 1), Run(tmp_path)
    results = ({"bbox": {"AP": value}} for value in (5, 30, float("nan"), 20, 10))
    averaging = WeightAveragingHook(model, 0)
    hook = validation.BestWeightsHook(run, model, averaging, results.__next__)
    hook.trainer = trainer = SimpleNamespace(max_iter=103, storage=EventStorage())
    for trainer.iter in range(103):
        model.weight.data.fill_(trainer.iter + 1)
        hook.after_step()
    assert model.weight.item() == run.best_iteration == 42
    assert next(results, None) is None


@pytest.mark.parametrize(
    ("splits", "train", "evaluated", "expected_size"),
    [
        ({"train": 3, "val": 2, "test": 1}, "train", "test", 2),
        ({"train": 3, "val": 2, "test": 1}, "val", "test", None),
        ({"train": 3, "test": 1}, "train", "test", None),
        ({"train": 5}, "train", None, 1),
    ],
)
def test_validation_never_uses_test_or_training_images(
    splits, train, evaluated, expected_size, tmp_path
):
    write_synthetic_dataset(tmp_path / "data", splits, height=32, width=32)
    dataset = DatasetSource(tmp_path / "data")
    name = dataset.register_validation_set(dataset.resolve_splits(train, evaluated), 100)
    assert (name and len(DatasetCatalog.get(name))) == expected_size


@pytest.mark.conda
def test_mixin_gives_default_trainer_the_recipe(synthetic_dataset, tmp_path):
    class Trainer(RecipeMixin, DefaultTrainer):
        pass

    overrides = {"DATASETS.TRAIN": ("synthetic_train",), "DATASETS.TEST": (), "SOLVER.MAX_ITER": 2}
    cfg = build_small_config(overrides=overrides | {"OUTPUT_DIR": str(tmp_path)})
    cfg.MODEL.DFPN.IN_FEATURES = TINY_ERPN_OVERRIDES["MODEL.DFPN.IN_FEATURES"]
    assert isinstance(Trainer(cfg).optimizer, torch.optim.SGD)  # the config sets a learning rate
    cfg.SOLVER.BASE_LR = 0.02  # the preset's
    trainer = Trainer(cfg)
    trainer.train()
    assert isinstance(trainer.optimizer, ClippedAdamW)
    assert (trainer.cfg.SOLVER.BASE_LR, cfg.SOLVER.BASE_LR) == (0.001, 0.02)
    assert trainer.cfg.SOLVER.LR_SCHEDULER_NAME == "WarmupCosineLR"
