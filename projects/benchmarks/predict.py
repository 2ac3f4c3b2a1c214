"""Time the features of `erpn predict`, from Python and as a command, on small and large inputs."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
from PIL import Image

from erpn_d2.data import IMAGE_SUFFIXES, read_image
from erpn_d2.engine import OnnxPredictor, Predictor, predict

from ..common import create_parser, format_table
from .interfaces import OUTPUT, time_command

_IMAGE_SIZES = (640, 480), (4000, 3000)
_FRAME_SIZES = (640, 480), (1920, 1440)  # one aspect ratio, so the model's input is the same


def write_images(paths: list[Path], size: tuple[int, int], directory: Path) -> Path:
    directory.mkdir()
    for index, path in enumerate(paths):
        Image.fromarray(read_image(path)).resize(size).save(directory / f"{index}.jpg")
    return directory


def write_video(paths: list[Path], size: tuple[int, int], video_path: Path) -> Path:
    with av.open(video_path, "w") as container:
        stream: Any = container.add_stream("h264", 25, {"preset": "ultrafast"})
        stream.codec_context.width, stream.codec_context.height = size
        for path in paths:
            frame = av.VideoFrame.from_image(Image.fromarray(read_image(path)).resize(size))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return video_path


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def run_predict(predictor: Any, source: Path, options: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as output_directory:
        predict(predictor, [source], output_directory, **options)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run", help="a run directory")
    parser.add_argument("directory", type=Path, help="a directory of images")
    parser.add_argument("--images", type=int, default=20, help="the maximum number of images")
    parser.add_argument("--rounds", type=int, default=3, help="from Python; a command runs once")
    args = parser.parse_args()

    paths = sorted(p for p in args.directory.rglob("*") if p.suffix.lower() in IMAGE_SUFFIXES)
    if not (paths := paths[: args.images]):
        parser.error(f"{args.directory} has no images.")
    erpn, predictor, rows = ["-m", "erpn_d2"], Predictor(args.run), []
    with tempfile.TemporaryDirectory() as name:
        directory, onnx_path = Path(name), Path(name, "model.onnx")
        export_seconds = time_command([*erpn, "export", args.run, "--output", onnx_path])
        predictors = {args.run: predictor, onnx_path: OnnxPredictor(onnx_path)}
        cases: list[tuple[str, Any, Any, Path, str | None]] = []
        for size in _IMAGE_SIZES:
            images = write_images(paths, size, directory / f"images_{size[0]}")
            cases.append(("visualizations", size, args.run, images, None))
            cases.append(("YOLO labels only", size, args.run, images, "yolo"))
            cases.append(("ONNX, visualizations", size, onnx_path, images, None))
        for size in _FRAME_SIZES:
            video = write_video(paths, size, directory / f"video_{size[0]}.mp4")
            cases.append(("video", size, args.run, video, None))
        inputs = [predictor.preprocess_image(read_image(path)) for path in cases[0][3].iterdir()]
        run_model = functools.partial(predictor.predict_batch, inputs[: predictor.batch_size])

        for label, size, model, source, labels in cases:
            options = {"labels": labels, "pictures": False} if labels else {}
            run_case = functools.partial(run_predict, predictors[model], source, options)
            seconds, ratios = [], []
            for _ in range(args.rounds):
                model_seconds = statistics.median(measure_seconds(run_model) for _ in range(5))
                seconds.append(measure_seconds(run_case))
                ratios.append(seconds[-1] / model_seconds * predictor.batch_size / len(paths))
            flags = ["--labels", labels, "--no-pictures"] if labels else []
            command = [*erpn, "predict", model, source, "--output", OUTPUT, *flags]
            medians = map(statistics.median, (seconds, ratios))
            rows.append([label, "{}x{}".format(*size), *medians, time_command(command)])
    headers = ["Feature", "Input", "Python, s", "Over the PyTorch model alone", "Command, s"]
    print(format_table(headers, rows, precision=1))
    print(f"\n{len(paths)} images or frames. erpn export took {export_seconds:.1f} s.")


if __name__ == "__main__":
    main()
