from detectron2.utils.events import EventStorage, JSONWriter

from erpn_d2.report.metrics import read_curves


def write_training_log(path, start, stop, loss):
    """Write as Detectron2's trainer does: every 10 iterations, with SVM refits between writes."""
    writer = JSONWriter(str(path))
    with EventStorage(start) as storage:
        for storage.iter in range(start, stop):
            storage.put_scalars(total_loss=loss, **{"bbox/AP-loss": 1.0})
            if storage.iter % 20 == 15:
                storage.put_scalar("svm/C", loss, smoothing_hint=False)
            if storage.iter % 10 == 9:
                writer.write()
    writer.close()


def read_curves_as_dicts(path):
    return {name: dict(curve.tolist()) for name, curve in read_curves(path).items()}


def test_resumed_run_replaces_repeated_iterations(tmp_path):
    path = tmp_path / "metrics.json"
    write_training_log(path, 0, 50, loss=5)
    path.write_bytes(path.read_bytes()[:-8])
    assert read_curves_as_dicts(path) == {
        "total_loss": {9: 5, 19: 5, 29: 5, 39: 5},
        "svm/C": {15: 5, 35: 5},
    }

    write_training_log(path, 20, 60, loss=2)
    assert read_curves_as_dicts(path) == {
        "total_loss": {9: 5, 19: 5, 29: 2, 39: 2, 49: 2, 59: 2},
        "svm/C": {15: 5, 35: 2, 55: 2},
    }
    assert read_curves(path)["total_loss"][:, 0].tolist() == [9, 19, 29, 39, 49, 59]


def test_invalid_lines_are_skipped(tmp_path):
    path = tmp_path / "metrics.json"
    records = b'{"iteration": 1, "loss_a": "x"}\n{"loss_a": 1}\n{"iteration": 2, "loss_a": 3}\n'
    path.write_bytes(b"\0\0\xff\n[1]\nnull\n\n" + records)
    assert read_curves_as_dicts(path) == {"loss_a": {2: 3}}
