import re

import torch
from detectron2.engine.defaults import create_ddp_model

from erpn_d2 import register_dataset
from tests.helpers import (
    build_small_model,
    make_input,
    make_random_image,
    make_synthetic_batches,
    run_training_steps,
)
from tests.processes import run_in_two_processes


def train_one_rank(rank, output_directory, dataset_directory):
    torch.set_num_threads(1)
    register_dataset("synthetic", dataset_directory)
    model = build_small_model(
        overrides={"SOLVER.MAX_ITER": 3, "DATASETS.TRAIN": ("synthetic_train",)}
    )
    ddp_model = create_ddp_model(model, broadcast_buffers=False, device_ids=None)
    # Rank 0 fits the SVM but has no boxes, so it depends on the samples of rank 1.
    run_training_steps(
        ddp_model,
        make_synthetic_batches(3) if rank else [[make_input(make_random_image(64, 64), [])]] * 3,
    )
    # Each rank has its own samples and its own batch norm statistics.
    state = {
        k: v for k, v in model.state_dict().items() if not re.search(r"\.bank\.|\.running_", k)
    }
    torch.save(state, output_directory / f"{rank}.pth")


def test_ranks_end_with_equal_state_when_one_has_no_boxes(synthetic_dataset, tmp_path):
    run_in_two_processes(train_one_rank, tmp_path, synthetic_dataset)
    rank0_state, rank1_state = (torch.load(tmp_path / f"{rank}.pth") for rank in (0, 1))
    assert rank0_state["proposal_generator.refiner.scorer.fitted"]
    assert rank0_state["proposal_generator.anchor_generator.shapes"].max() < 50
    torch.testing.assert_close(rank0_state, rank1_state, atol=0, rtol=0)
