"""Running a file of `erpn export` under onnxruntime."""

import json
from pathlib import Path
from typing import Any

import msgspec
import torch
from detectron2.data import transforms as T
from detectron2.modeling import detector_postprocess
from detectron2.structures import Boxes, Instances

from ..config.settings import Setting, Settings
from ..data.slicing import Slicing
from ..evaluation.thresholds import Thresholds
from ..utils.files import PathLike
from .base_predictor import BasePredictor
from .filtering import Threshold

# The settings that the graph fixes, by their keys in the metadata's "limits".
EXPORTED_SETTINGS: dict[str, Setting[Any]] = {
    "score_threshold": Settings.score_threshold,
    "detections": Settings.detections_per_image,
    "proposals": Settings.post_nms_topk_test,
}


class _Preprocessing(msgspec.Struct):
    short_side: int
    max_long_side: int


class _Metadata(msgspec.Struct):
    classes: list[str]
    preprocessing: _Preprocessing
    category_ids: list[int] | None = None
    thresholds: Thresholds | None = None
    slicing: Slicing | None = None
    limits: dict[str, int | float | None] = {}


class OnnxPredictor(BasePredictor):
    """`Predictor` for an exported model, on a CPU. See there for the arguments."""

    has_instances = has_proposals = True

    def __init__(
        self,
        path: PathLike,
        *,
        threshold: Threshold | None = None,
        precision: float | None = None,
        agnostic_nms: bool = False,
    ) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise OSError("An ONNX file needs onnxruntime: pip install onnxruntime") from None
        content, options = Path(path).expanduser().read_bytes(), onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
            texts = self._session.get_modelmeta().custom_metadata_map
            values = {
                key: json.loads(texts[key]) for key in _Metadata.__struct_fields__ if key in texts
            }
            metadata = msgspec.convert(values, _Metadata)
        except Exception as error:  # onnxruntime's errors have no common base class
            raise ValueError(f"{path} is not a model of erpn export: {error}") from None
        self.classes, self.thresholds, self.slicing = (
            metadata.classes,
            metadata.thresholds,
            metadata.slicing,
        )
        self.category_ids = metadata.category_ids or range(1, len(self.classes) + 1)
        self.detection_filter = self._build_filter(threshold, precision, agnostic_nms)
        self._settings = {
            setting: metadata.limits.get(key) for key, setting in EXPORTED_SETTINGS.items()
        }
        resize = T.ResizeShortestEdge(*msgspec.structs.astuple(metadata.preprocessing))
        self._augmentations = T.AugmentationList([resize])

    def get_setting(self, setting: Setting[Any]) -> Any:
        return self._settings.get(setting)

    def _run_model(self, batch: list[dict[str, Any]]) -> list[dict[str, Any]]:
        outputs = []
        for record in batch:
            image = record["image"].permute(1, 2, 0).contiguous().numpy()
            tensors = run_session(self._session, image)
            instances = Instances(
                image.shape[:2],
                pred_boxes=Boxes(tensors["boxes"]),
                scores=tensors["scores"],
                pred_classes=tensors["classes"],
                **({"pred_masks": tensors["masks"][:, None]} if "masks" in tensors else {}),
            )
            proposals = Instances(
                image.shape[:2],
                proposal_boxes=Boxes(tensors["proposal_boxes"]),
                objectness_logits=tensors["objectness_logits"],
            )
            size = record["height"], record["width"]
            outputs.append(
                {
                    "instances": detector_postprocess(instances, *size),
                    "proposals": detector_postprocess(proposals, *size),
                }
            )
        return outputs


def run_session(session: Any, image: Any) -> dict[str, torch.Tensor]:
    """Return the unpadded outputs for an (H, W, 3) image, also of a graph with a batch axis."""
    names, is_batched = (
        [output.name for output in session.get_outputs()],
        session.get_inputs()[0].name == "images",
    )
    arrays = session.run(names, {"images": image[None]} if is_batched else {"image": image})
    tensors = dict(zip(names, map(torch.from_numpy, arrays), strict=True))
    if not is_batched:
        return tensors
    detection_count, proposal_count = tensors.pop("counts")[0]
    return {
        name: x[
            0,
            : proposal_count
            if name in ("proposal_boxes", "objectness_logits")
            else detection_count,
        ]
        for name, x in tensors.items()
    }
