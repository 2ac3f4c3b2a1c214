import itertools
import math

import pytest
import torch
from detectron2.data import build_detection_train_loader
from detectron2.utils.env import seed_all_rng

from erpn_d2.config.loading import load_config
from erpn_d2.engine import Observer, optimization
from erpn_d2.engine.train_loader import build_train_loader
from erpn_d2.modeling.proposal_generator import box_monitor
from tests.dispatch import count_dispatches
from tests.engine.helpers import load_metrics, train_tiny_run


def test_iteration_syncs_once_and_logging_adds_one_sync(synthetic_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(box_monitor, "_BATCH_COUNT", 1)  # it synchronizes until it has finished
    sync_counts = []

    class Recorder(Observer):
        def progress(self, task, done, total, detail=""):
            sync_counts.append(counter.sync_count)
            if done == 9:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), count_dispatches() as counter:
        # A worker keeps the mapper's own calls, which are on host tensors, out of the count.
        train_tiny_run(
            synthetic_dataset,
            tmp_path,
            {"DATALOADER.NUM_WORKERS": 1},
            steps=90,
            observer=Recorder(),
        )
    assert [b - a for a, b in itertools.pairwise(sync_counts[1:])] == [1, 2, 1, 1, 2, 1, 1, 2]
    records = load_metrics(tmp_path)[:3]
    assert [record["iteration"] for record in records] == [2, 5, 8]
    assert all(math.isfinite(record["total_loss"]) and "data_time" in record for record in records)


def test_diverged_iteration_does_not_replace_checkpoint(tiny_dataset, tmp_path, monkeypatch):
    calls, original_call = itertools.count(), optimization.TrainingStep.__call__

    def diverge_at_second_call(step, batch):
        return {
            **original_call(step, batch),
            "loss_extra": torch.tensor([0, math.nan][next(calls)]),
        }

    monkeypatch.setattr(optimization.TrainingStep, "__call__", diverge_at_second_call)
    with pytest.raises(FloatingPointError, match="at iteration 1"):
        train_tiny_run(tiny_dataset, tmp_path, {"SOLVER.CHECKPOINT_PERIOD": 1}, steps=600)
    assert torch.load(tmp_path / "model_latest.pth")["iteration"] == 0


def test_batches_match_detectron2_and_resume_with_both_orientations(monkeypatch):
    config = load_config(None)
    config.merge_overrides(["SEED", 3, "MODEL.DEVICE", "cpu"])
    records = [{"width": 1 + index % 3, "height": 2, "index": index} for index in range(11)]
    arguments = {"dataset": records, "mapper": dict, "total_batch_size": 2}
    monkeypatch.setattr(
        type(config),
        "get_train_loader_call",
        lambda _: (build_detection_train_loader, dict(arguments)),
    )
    seed_all_rng(3)
    expected = list(itertools.islice(build_detection_train_loader(**arguments), 12))
    assert list(itertools.islice(build_train_loader(config, 0), 12)) == expected
    assert list(itertools.islice(build_train_loader(config, 5), 7)) == expected[5:]
