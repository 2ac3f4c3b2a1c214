"""Run an exported detector with only onnxruntime and OpenCV: python onnx_example.py MODEL IMAGE"""

import json
import sys

import cv2
import numpy as np
import onnxruntime


def detect(session: onnxruntime.InferenceSession, bgr: np.ndarray) -> list[np.ndarray]:
    """Return (K, 4) XYXY boxes in the pixels of `bgr`, (K,) scores and (K,) class indices."""
    resize = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    size_wh = np.array(bgr.shape[1::-1])
    scale = min(resize["short_side"] / size_wh.min(), resize["max_long_side"] / size_wh.max()) or 1
    resized_wh = (size_wh * scale + 0.5).astype(int)
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    rgb = cv2.resize(bgr, resized_wh.tolist(), interpolation=interpolation)[:, :, ::-1]
    boxes, scores, classes = session.run(["boxes", "scores", "classes"], {"image": rgb})
    return [boxes * np.tile(size_wh / resized_wh, 2), scores, classes]


if __name__ == "__main__":
    session = onnxruntime.InferenceSession(sys.argv[1])
    class_names = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    image = cv2.imread(sys.argv[2])
    if image is None:
        sys.exit(f"Cannot read {sys.argv[2]}")
    for box, score, class_index in zip(*detect(session, image), strict=True):
        print(class_names[class_index], f"{score:.2f}", box.round(1))
