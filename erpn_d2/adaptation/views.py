"""The backbone's features of augmented views of a few labeled images."""

import itertools
from collections.abc import Container, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from detectron2.structures import ImageList
from torch import Tensor

from ..modeling.proposal_generator.structures import stack_image_sizes_wh
from ..modeling.roi_heads.svm_layers import IMAGES_KEY
from ..modeling.sampling import create_seeded_generator
from .augmentation import augment_image

MAX_EXAMPLES = 1000
MAX_CACHED_VIEWS = 64

_MIN_VIEWS, _MAX_VIEWS = 24, 40  # unless there are more images

type Example = dict[str, Any]


class Labels(NamedTuple):
    """The ground truth of an image."""

    image_index: int
    boxes: Tensor  # (G, 4)
    classes: Tensor  # (G,)


class View(NamedTuple):
    features: dict[str, Tensor]  # (1, C, H, W) each
    image_sizes_wh: Tensor  # (1, 2)
    labels: Labels


@dataclass
class Views:
    """The first view of each image is not augmented, and precedes all augmented views.

    Attributes:
        labels: for each view, those of its image before augmentation.
        items: the views, each computed when it is read. They can be read once, or after `cache`
            repeatedly.
    """

    labels: list[Labels]
    items: Iterable[View]

    def cache(self) -> "Views":
        return Views(self.labels, list(self.items))

    def select(self, image_indices: Container[int]) -> "Views":
        """Return the views of some images. Call `cache` first."""
        return Views(
            [labels for labels in self.labels if labels.image_index in image_indices],
            [view for view in self.items if view.labels.image_index in image_indices],
        )


def extract_views(
    model: Any, examples: Iterable[Example], seed: int = 0, first_stage_only: bool = False
) -> Views:
    """Validate `examples`, and prepare the backbone's pass over their views.

    Args:
        examples: as in `adapt`. If they have a length, they are read by index and not stored.
        first_stage_only: use more views, and vertical flips, which could change a class.
    """
    dataset: Any = examples
    if not (isinstance(examples, Sized) and hasattr(examples, "__getitem__")):
        dataset = list(itertools.islice(examples, MAX_EXAMPLES + 1))
    if (count := len(dataset)) > MAX_EXAMPLES:
        raise ValueError(
            f"examples must have at most {MAX_EXAMPLES} images. With more, fine-tune instead."
        )
    labels = [_extract_labels(dataset[index], index, model.device) for index in range(count)]
    if not any(len(image_labels.boxes) for image_labels in labels):
        raise ValueError("examples must have at least one non-empty ground-truth box, got 0")
    min_views = MAX_CACHED_VIEWS if first_stage_only else _MIN_VIEWS
    view_count = max(min_views, min(2 * count, _MAX_VIEWS), count)
    labels = list(itertools.islice(itertools.cycle(labels), view_count))
    return Views(labels, _run_backbone(model, dataset, labels, seed, first_stage_only))


@torch.no_grad()
def _run_backbone(
    model: Any, examples: Any, labels: list[Labels], seed: int, flip_vertically: bool
) -> Iterator[View]:
    generator = create_seeded_generator(model.device, seed)
    for index, (image_index, boxes, classes) in enumerate(labels):
        image, epoch = examples[image_index]["image"].to(model.device), index // len(examples)
        image, boxes = augment_image(image, boxes, epoch, generator, flip_vertically)
        normalized = (image - model.pixel_mean) / model.pixel_std
        batch = ImageList.from_tensors([normalized], model.backbone.size_divisibility)
        features = {name: x.float() for name, x in model.backbone(batch.tensor).items()}
        features[IMAGES_KEY] = batch.tensor
        image_sizes_wh = stack_image_sizes_wh(batch.image_sizes, model.device)
        yield View(features, image_sizes_wh, Labels(image_index, boxes, classes))


def _extract_labels(example: Example, index: int, device: torch.device) -> Labels:
    if "image" not in example or "instances" not in example:
        raise ValueError(
            f'examples[{index}] must have the keys "image" and "instances", got '
            f"{list(example)}. Map it with DatasetMapper(is_train=True, ...)."
        )
    instances = example["instances"].to(device)
    if not (example["image"].isfinite().all() and instances.gt_boxes.tensor.isfinite().all()):
        raise ValueError(f"examples[{index}] contains NaN or Inf in its image or gt_boxes")
    boxes, is_nonempty = instances.gt_boxes.tensor, instances.gt_boxes.nonempty()
    classes = instances.get_fields().get("gt_classes", boxes.new_zeros(len(boxes)).long())
    return Labels(index, boxes[is_nonempty], classes[is_nonempty])
