import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

from erpn_d2 import register_dataset
from erpn_d2.config.settings import Settings
from erpn_d2.data import read_image
from erpn_d2.engine import Observer, Predictor, predict
from erpn_d2.inference import limits
from erpn_d2.inference.video import VideoWriter, read_frames
from tests.data.samples import get_boxes as read_boxes
from tests.engine.helpers import RecordingObserver


@pytest.fixture(scope="module")
def predictor(trained_run, device):
    return Predictor(trained_run.folder, device=device)


@pytest.fixture
def image_path(tiny_dataset):
    return tiny_dataset / "val" / "0000.jpg"


def get_boxes(output):
    return output["instances"].pred_boxes.tensor


def test_path_array_and_pillow_inputs_agree(predictor, image_path, tmp_path):
    rgb, exif = read_image(image_path), Image.Exif()
    exif[0x0112] = 6  # rotate clockwise to display
    Image.fromarray(np.rot90(rgb)).save(tmp_path / "rotated.png", exif=exif)
    expected = predictor(image_path)
    assert list(expected) == ["instances"] and len(get_boxes(expected)) == 20
    for equivalent in (
        rgb,
        rgb.astype(np.uint16) * 257,
        str(image_path),
        image_path.read_bytes(),
        tmp_path / "rotated.png",
        Image.open(tmp_path / "rotated.png"),
    ):
        torch.testing.assert_close(get_boxes(predictor(equivalent)), get_boxes(expected))
    with pytest.raises(ValueError, match="uint8 RGB"):
        predictor(rgb / 255)


def test_results_are_independent_of_batch(trained_run, image_path):
    predictor, rgb = Predictor(trained_run.folder, device="cpu"), read_image(image_path)
    images = [rgb, rgb[:, :64], rgb[::-1], rgb[:40]]
    unbatched = [predictor(item, proposals=True) for item in images]
    predictor.batch_size = 3
    for first, second in zip(unbatched, predictor(images, proposals=True), strict=True):
        assert first["instances"].image_size == second["instances"].image_size
        logits = (output["proposals"].objectness_logits for output in (first, second))
        torch.testing.assert_close(*logits, atol=1e-3, rtol=0)
    assert predictor([]) == []


def test_predictions_match_evaluation_output(trained_run, image_path, tmp_path):
    predict(Predictor(trained_run.folder, device="cpu"), [image_path], tmp_path, threshold=0)
    written = COCO(tmp_path / "detections.json").loadAnns(range(1, 21))
    evaluated = json.loads((trained_run.folder / "coco_instances_results.json").read_text())[:20]
    for actual, expected in zip(written, evaluated, strict=True):
        assert actual["bbox"] == pytest.approx(expected["bbox"], abs=0.011)
        assert actual["category_id"] == expected["category_id"]


def test_visualization_paths_are_unique_and_unreadable_files_are_reported(
    predictor, image_path, tmp_path
):
    for name in "a/x.jpg", "a/x-2.jpg", "a/X.jpeg", "a/deep/x.jpg", "a/._x.jpg", "b/x.jpg":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image_path, tmp_path / name)
    for name in "truncated.jpg", "truncated.mp4":
        (tmp_path / "b" / name).write_bytes(b"\0" * 20)
    inputs, output = [tmp_path / "a", tmp_path / "b", tmp_path / "b" / "x.jpg"], tmp_path / "out"
    summary = predict(predictor, inputs, output, proposals=True)
    assert summary.frame_count == len(list(output.rglob("*.jpg"))) == 5
    assert sorted("truncated.jpg" in error for error in summary.read_errors) == [False, True]
    proposals = COCO(output / "proposals.json")
    assert len({entry["picture"].lower() for entry in proposals.imgs.values()}) == 5
    assert len(proposals.imgToAnns) == 5
    with pytest.raises(FileExistsError):
        predict(predictor, inputs, output)


def write_video(path, image_rgb, frame_count):
    av = pytest.importorskip("av")
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("mpeg4", 10, {"g": "1"})
        stream.codec_context.height, stream.codec_context.width = image_rgb.shape[:2]
        for frame in [av.VideoFrame.from_ndarray(image_rgb, "rgb24") for _ in range(frame_count)]:
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def test_video_input_writes_video(predictor, image_path, tmp_path):
    video = write_video(tmp_path / "clip.mts", read_image(image_path), 5)
    assert not predict(
        predictor, [video], tmp_path / "out", threshold=1, frame_stride=2
    ).read_errors
    frames = list(read_frames(tmp_path / "out" / "clip.mp4"))
    assert len(frames) == 3
    assert np.abs(frames[0].astype(int) - read_image(image_path)).mean() < 12
    images = COCO(tmp_path / "out" / "detections.json").imgs.values()
    assert [entry["frame"] for entry in images] == [0, 2, 4]


@pytest.mark.parametrize("suffix", ["avi", "mkv", "mp4"])
def test_truncated_video_raises(image_path, tmp_path, suffix):
    video = write_video(tmp_path / f"clip.{suffix}", read_image(image_path), 40)
    assert len(list(read_frames(video))) == 40
    os.truncate(video, video.stat().st_size * 3 // 4)
    with pytest.raises(ValueError, match=rf"clip\.{suffix} .* truncated after"):
        list(read_frames(video))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no device that is always full")
def test_full_disk_raises_and_deletes_video(image_path, tmp_path):
    source = write_video(tmp_path / "clip.avi", read_image(image_path), 1)
    (tmp_path / "out.mp4").symlink_to("/dev/full")
    writer = VideoWriter(tmp_path / "out.mp4", source, 95, 64)
    with pytest.raises(OSError, match=r"out\.mp4: No space"):
        writer.write(read_image(image_path)[:, :95])
        writer.close()
    assert not (tmp_path / "out.mp4").is_symlink()


def test_every_image_in_directory_is_processed_or_named(predictor, image_path, tmp_path):
    image, directory = Image.open(image_path), tmp_path / "in"
    for path in directory, tmp_path / "linked":
        path.mkdir()
    (directory / "link").symlink_to(tmp_path / "linked")
    image.save(directory / "link/a.gif")
    image.save(directory / "no_suffix", "PPM")
    image.save(directory / "stack.tif", save_all=True, append_images=[image.rotate(180)])
    for name in "a.heic", "a.xml":
        (directory / name).write_text("text")
    observer = RecordingObserver()
    summary = predict(predictor, [directory], tmp_path / "out", threshold=1, observer=observer)
    images = COCO(tmp_path / "out/detections.json").imgs.values()
    expected = ["link/a.jpg", "no_suffix.jpg", "stack.pages/0.jpg", "stack.pages/1.jpg"]
    assert [entry["picture"] for entry in images] == expected
    assert ["a.heic" in error for error in summary.read_errors] == [True]
    assert ["*.xml (1)" in note for note in observer.notes] == [True]


def test_threshold_and_limits_of_model_do_not_cut_off_detections(
    trained_run, image_path, tmp_path, monkeypatch
):
    monkeypatch.setattr(limits, "_MIN_OBJECT_SCORE", 0)
    monkeypatch.setattr(limits, "_MAX_LIMIT", 100)
    predictor = Predictor(trained_run.folder, device="cpu")
    strict = predictor.copy_unless_fixed({Settings.score_threshold: 0.99})
    assert len(strict(image_path)["instances"]) == 0
    summary = predict(strict, [image_path], tmp_path, threshold=0, pictures=False)
    assert (summary.detection_count, summary.truncated_files) == (4 * 20, [str(image_path)])


@pytest.mark.parametrize("label_format", ["yolo", "voc"])
def test_label_files_read_back_as_the_detections(
    predictor, image_path, tmp_path, dataset_name, label_format
):
    predict(predictor, [image_path], tmp_path, threshold=0, labels=label_format, pictures=False)
    expected = COCO(tmp_path / "detections.json").loadAnns(range(1, 21))
    (tmp_path / "detections.json").unlink()
    shutil.copy(image_path, tmp_path / "labels")
    name = register_dataset(dataset_name, tmp_path / "labels")["all"]
    for (class_name, *box, _), detection in zip(read_boxes(name)[0], expected, strict=True):
        assert class_name == predictor.classes[detection["category_id"] - 1]
        assert box == pytest.approx(detection["bbox"], abs=0.02 if label_format == "yolo" else 2)


def test_interruption_keeps_completed_outputs(trained_run, tiny_dataset, tmp_path):
    class InterruptingObserver(Observer):
        def progress(self, task, done, total, detail=""):
            if done:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt):
        predict(
            Predictor(trained_run.folder, device="cpu"),
            [tiny_dataset],
            tmp_path,
            observer=InterruptingObserver(),
        )
    assert 0 < len(COCO(tmp_path / "detections.json").imgs) == len([*tmp_path.rglob("*.jpg")]) < 10
