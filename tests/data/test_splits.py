import shutil

import pytest
from detectron2.data import DatasetCatalog

from erpn_d2.data.splits import DatasetSource
from tests.helpers import format_voc_object, write_voc


def create_dataset(directory, splits):
    """Images a to h have a box; z has none."""
    annotations = dict.fromkeys("abcdefgh", format_voc_object("dog", (10, 20, 60, 80)))
    write_voc(directory, annotations | {"z": ""}, splits)
    return DatasetSource(directory)


def get_train_and_eval_stems(dataset):
    splits = dataset.register_splits(dataset.resolve_splits())
    return tuple(
        "".join(sorted(record["file_name"][-5] for record in DatasetCatalog.get(name)))
        for name in (splits.train_name, splits.eval_name)
    )


@pytest.mark.parametrize(
    ("splits", "train_stems", "eval_stems"),
    [
        ({"train": "ab", "val": "c", "test": "d"}, "ab", "c"),
        ({"train": "ab", "val": "c", "trainval": "abc", "test": "d"}, "abc", "d"),
        ({"train": "ab", "val": "c", "trainval": "abc", "test": "z"}, "ab", "c"),
        ({"trainval": "abc", "val": "c"}, "ab", "c"),
        ({"train": "abc", "val": "cd"}, "ab", "cd"),
        ({"train": "abc", "val": "d", "trainval": "e", "test": "f"}, "abc", "d"),
    ],
)
def test_training_set_excludes_evaluation_images(tmp_path, splits, train_stems, eval_stems):
    assert get_train_and_eval_stems(create_dataset(tmp_path, splits)) == (train_stems, eval_stems)


@pytest.mark.parametrize("other_splits", [{}, {"val": "abcdefghz"}, {"test": "z"}])
def test_seeded_holdout_without_usable_evaluation_split(tmp_path, other_splits):
    dataset = create_dataset(tmp_path, {"train": "abcdefghz", **other_splits})
    train_stems, eval_stems = get_train_and_eval_stems(dataset)
    assert len(eval_stems) == 2 and "z" in train_stems
    assert sorted(train_stems + eval_stems) == list("abcdefghz")
    assert DatasetSource(dataset.path).resolve_splits() == dataset.resolve_splits()


def test_copy_of_evaluation_image_is_not_trained_on(tmp_path):
    dataset = create_dataset(tmp_path, {"train": "abc", "val": "de"})
    shutil.copy(tmp_path / "JPEGImages/d.jpg", tmp_path / "JPEGImages/a.jpg")
    assert get_train_and_eval_stems(dataset) == ("bc", "de")
    (warning,) = dataset.register_splits(dataset.resolve_splits()).warnings
    assert warning.endswith("JPEGImages/a.jpg = JPEGImages/d.jpg")


def test_holdout_includes_background_images(tmp_path):
    objects = dict.fromkeys("abcde", format_voc_object("dog", (10, 20, 60, 80)))
    write_voc(tmp_path, objects | dict.fromkeys("qrstuvwxyz", ""), {})
    _, eval_stems = get_train_and_eval_stems(DatasetSource(tmp_path))
    assert [stem in objects for stem in eval_stems] == [True, False, False]


@pytest.mark.parametrize(
    ("splits", "validation_split", "train_count"),
    [
        ({"train": "abcd", "val": "ef", "test": "gh"}, "val", 4),
        ({"train": "abcdef", "val": "gh"}, "train", 5),
        ({"train": "abcd", "val": "ef", "trainval": "abcdef", "test": "gh"}, "trainval", 5),
    ],
)
def test_reserved_validation_images_are_in_neither_set(
    tmp_path, splits, validation_split, train_count
):
    dataset = create_dataset(tmp_path, splits)
    dataset.reserves_validation = True
    (train_stems, eval_stems), spec = get_train_and_eval_stems(dataset), dataset.resolve_splits()
    assert (spec.validation_split, len(train_stems), eval_stems) == (
        validation_split,
        train_count,
        "gh",
    )
    assert spec.validation and not {file[-5] for file in spec.validation} & {
        *train_stems,
        *eval_stems,
    }


def test_too_few_images_or_unknown_split_raises(tmp_path):
    dataset = create_dataset(tmp_path, {"train": "az"})
    with pytest.raises(ValueError, match="at least 2 images with boxes"):
        dataset.resolve_splits()
    with pytest.raises(ValueError, match=r"one of \['train'\], got 'vall'"):
        dataset.resolve_splits(test="vall")
