import numpy as np
from detectron2.data import DatasetCatalog

import erpn_d2
from erpn_d2.evaluation.bootstrap import Matches
from erpn_d2.report import DetectionRecorder
from tests.evaluation.samples import (
    evaluate_outputs,
    make_noisy_outputs,
    record_outputs,
    register_random_dataset,
)
from tests.processes import run_in_two_processes


def record_shard(rank, directory):
    (dataset,) = erpn_d2.register_dataset("shards", directory / "data").values()
    recorder = DetectionRecorder(dataset)
    recorder.process(DatasetCatalog.get(dataset)[rank::2], make_noisy_outputs(dataset)[rank::2])
    assert recorder.evaluate() == {}
    recorder.matches.save(directory / f"{rank}.npz")


def test_two_process_matches_equal_single_process(dataset_name, tmp_path):
    dataset = register_random_dataset(dataset_name, tmp_path / "data", ["a", "b"])
    run_in_two_processes(record_shard, tmp_path)
    expected = record_outputs(dataset, make_noisy_outputs(dataset)).matches
    np.testing.assert_equal(vars(Matches.load(tmp_path / "0.npz")), vars(expected))


def test_reset_discards_previous_evaluation(dataset_name, tmp_path):
    dataset = register_random_dataset(dataset_name, tmp_path, ["a", "b"])
    recorder, second_outputs = (
        record_outputs(dataset, make_noisy_outputs(dataset)),
        make_noisy_outputs(dataset, seed=1),
    )
    evaluate_outputs(recorder, dataset, second_outputs)
    np.testing.assert_equal(
        vars(recorder.matches), vars(record_outputs(dataset, second_outputs).matches)
    )
