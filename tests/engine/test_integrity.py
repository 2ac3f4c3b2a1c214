"""Training images are never evaluated, and a run directory's files always belong together."""

import shutil
import signal

import pytest
import yaml

from erpn_d2.engine import evaluate, train
from erpn_d2.utils.locking import lock_directory
from tests.engine.helpers import (
    IterationCallback,
    RecordingObserver,
    add_masks_and_keypoints,
    copy_run,
    edit_annotations,
    train_tiny_run,
)


def test_evaluation_matches_classes_by_name_and_excludes_training_images(
    trained_run, tiny_dataset, tmp_path
):
    def reverse_ids(coco):
        for entry, key in [*((c, "id") for c in coco["categories"])] + [
            (a, "category_id") for a in coco["annotations"]
        ]:
            entry[key] = 9 - entry[key]
        coco["categories"].append({"id": 1, "name": "unused"})

    def remove_discs(coco):
        coco["categories"] = [c for c in coco["categories"] if c["name"] != "disc"]
        coco["annotations"] = [a for a in coco["annotations"] if a["category_id"] != 8]

    data = shutil.copytree(tiny_dataset, tmp_path / "data")
    edit_annotations(data, reverse_ids)
    expected = trained_run.results["bbox"]
    assert evaluate(trained_run.folder, data, device="cpu")["bbox"]["AP"] == pytest.approx(
        expected["AP"]
    )
    edit_annotations(data, remove_discs)
    shutil.copy(data / "train/0003.jpg", data / "val/0001.jpg")
    observer = RecordingObserver()
    results = evaluate(trained_run.folder, data, device="cpu", observer=observer)
    assert [key for key in results["bbox"] if "-" in key] == [key for key in expected if "-" in key]
    assert observer.notes == ["Not evaluating 1 image that the model was trained on: val/0001.jpg"]
    assert observer.summary["Evaluation set"] == "2 images of val"


def test_resume_rejects_swapped_splits(trained_run, tiny_dataset, tmp_path):
    data = tmp_path / "data"
    (data / "annotations").mkdir(parents=True)
    for source, target in ("train", "val"), ("val", "train"):
        shutil.copytree(tiny_dataset / source, data / target)
        name = "annotations/instances_{}.json".format
        shutil.copy(tiny_dataset / name(source), data / name(target))
    with pytest.raises(ValueError, match="trained on other images"):
        train(data, copy_run(trained_run, tmp_path), steps=8, resume=True)


def test_background_images_are_trained_on(tiny_dataset, tmp_path):
    def keep_first_image_labeled(coco):
        first_id = coco["images"][0]["id"]
        coco["annotations"] = [a for a in coco["annotations"] if a["image_id"] == first_id]

    data = shutil.copytree(tiny_dataset, tmp_path / "data")
    edit_annotations(data, keep_first_image_labeled)
    edit_annotations(data, add_masks_and_keypoints)
    observer = RecordingObserver()
    masks = {"MODEL.MASK_ON": True, "INPUT.MASK_FORMAT": "bitmask", "INPUT.JITTER": True}
    masks |= {"MODEL.ROI_MASK_HEAD.CONV_DIM": 8}
    run = train_tiny_run(data, tmp_path / "run", masks, steps=2, observer=observer)
    assert observer.summary["Training set"] == "7 images of train, 6 of them without objects"
    config = run.load_config(device="cpu")
    assert len(config.get_train_loader_call()[1]["dataset"]) == 7


def test_extending_a_run_keeps_its_final_files_together(trained_run, tiny_dataset, tmp_path):
    directory = copy_run(trained_run, tmp_path)

    def read_final_files():
        return [
            (directory / n).read_bytes() for n in ("config.yaml", "model_final.pth", "results.json")
        ]

    expected = read_final_files()
    interrupt = IterationCallback(5, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        train(
            tiny_dataset,
            directory,
            ["INPUT.MIN_SIZE_TEST", 48],
            steps=6,
            resume=True,
            observer=interrupt,
        )
    assert read_final_files() == expected
    assert train(tiny_dataset, directory, resume=True).steps == 6
    assert yaml.safe_load(read_final_files()[0])["INPUT"]["MIN_SIZE_TEST"] == 48
    assert not list(directory.glob("*latest*"))


def test_locked_directory_is_rejected(trained_run, tiny_dataset, tmp_path):
    with lock_directory(tmp_path / "a/b"):
        with pytest.raises(FileExistsError, match="in use by another"):
            train_tiny_run(tiny_dataset, tmp_path / "a/b", resume=True)
        with pytest.raises(FileExistsError, match="in use by another"):
            evaluate(trained_run.folder, output=tmp_path / "a/b")
    assert not list(tmp_path.iterdir())


def test_zeroed_checkpoint_is_rejected(trained_run, tmp_path):
    directory = copy_run(trained_run, tmp_path)
    with open(directory / "model_final.pth", "r+b") as file:
        file.seek(file.seek(0, 2) // 3)
        file.write(bytes(4096))
    with pytest.raises(ValueError, match=r"model_final\.pth: it is corrupt"):
        evaluate(directory, device="cpu")
