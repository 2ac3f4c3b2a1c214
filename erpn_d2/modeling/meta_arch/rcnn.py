"""A two-stage detector that also returns its proposals, and can run as one static graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN, detector_postprocess
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from ...config import DEFAULTS
from ..roi_heads.box_losses import log_roi_statistics, supports_padded_losses
from ..roi_heads.centering import all_reduce_running_means
from ..sampling import get_random_key
from .batching import (
    PaddedBatch,
    collate_inference_batch,
    collate_training_batch,
    round_up_to_bucket,
)
from .channel_order import ChannelOrderCheck
from .compilation import CompiledFunction, begin_graph_step, set_forward_compiled
from .static_graph import compute_losses, predict_padded, supports_static_graph

Records = list[dict[str, Any]]


@META_ARCH_REGISTRY.register()
class RCNNWithProposals(GeneralizedRCNN):
    """`GeneralizedRCNN` whose outputs have "proposals" in addition to "instances".

    Args:
        compile: run through `torch.compile`, and on CUDA as CUDA graphs. The whole model is
            compiled if `supports_static_graph`; otherwise the backbone and the RPN head.
        kwargs: arguments of `GeneralizedRCNN`.
    """

    @configurable
    def __init__(self, *, compile: bool = DEFAULTS.ERPN.COMPILE, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.is_compiled = False
        self._channel_order_check = ChannelOrderCheck(self.input_format)
        self.set_compiled(compile)

    def set_compiled(self, enabled: bool) -> None:
        """Enable or disable compilation."""
        compile_whole_model = enabled and supports_static_graph(self)
        self._predict: Callable[..., Any] = predict_padded
        self._compute_losses: Callable[..., Any] = compute_losses
        if compile_whole_model:
            self._predict = CompiledFunction(predict_padded)
            self._compute_losses = CompiledFunction(compute_losses)
        for module in self.backbone, getattr(self.proposal_generator, "rpn_head", None):
            if module is not None and (enabled or self.is_compiled):
                set_forward_compiled(module, enabled and not compile_whole_model)
        self.is_compiled = enabled

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {**super().from_config(cfg), "compile": cfg.MODEL.get("ERPN", DEFAULTS.ERPN).COMPILE}

    def get_collate_function(self) -> Callable[[Records], PaddedBatch] | None:
        """Return a `collate_fn` for the training loader, or None if `forward` needs the records."""
        if (
            self._has_static_graph([])
            and self.vis_period == 0
            and supports_padded_losses(self.roi_heads.box_predictor)
        ):
            return functools.partial(
                collate_training_batch,
                size_divisibility=self.backbone.size_divisibility,
                use_buckets=self.is_compiled,
            )
        return None

    def forward(self, batched_inputs: Records | PaddedBatch) -> Any:
        if isinstance(batched_inputs, PaddedBatch):
            return self._forward_padded_batch(batched_inputs)
        if not self.training:
            return self.inference(batched_inputs)
        self._channel_order_check.add_records(batched_inputs)
        if self._has_static_graph(batched_inputs) and (collate := self.get_collate_function()):
            return self._forward_padded_batch(collate(batched_inputs))
        with begin_graph_step(self):
            return super().forward(batched_inputs)

    def inference(
        self,
        batched_inputs: Records,
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list[Any]:
        if detected_instances is not None or not do_postprocess or not self.proposal_generator:
            with begin_graph_step(self):
                return super().inference(batched_inputs, detected_instances, do_postprocess)
        return self.predict(batched_inputs, self.device)

    def predict(self, records: Records, device: torch.device) -> list[dict[str, Instances]]:
        """Run `inference`, and return the outputs on `device`."""
        assert not self.training
        with begin_graph_step(self):
            if not self._has_static_graph(records):
                return self._predict_instances(records, device)
            batch = collate_inference_batch(
                records,
                self.backbone.size_divisibility,
                self._uses_inference_buckets(),
                self.device,
            )
            predictions = self._predict(self, batch.images, batch.sizes_wh)
            return predictions.to_outputs(batch.output_sizes, device)

    def preprocess_image(self, batched_inputs: Records) -> ImageList:
        images = super().preprocess_image(batched_inputs)
        if self.is_compiled and self.training:
            bottom, right = (round_up_to_bucket(size) - size for size in images.tensor.shape[2:])
            images.tensor = nn.functional.pad(images.tensor, (0, right, 0, bottom))
        return images

    def _uses_inference_buckets(self) -> bool:
        """These norms would include the padding in their statistics."""
        norms = nn.GroupNorm, nn.InstanceNorm2d
        return self.is_compiled and not any(isinstance(m, norms) for m in self.modules())

    def _has_static_graph(self, records: Records) -> bool:
        return (
            supports_static_graph(self)
            and type(self).preprocess_image is RCNNWithProposals.preprocess_image
            and not torch.jit.is_tracing()
            # Collation passes no gradient to the images.
            and not any(record["image"].requires_grad for record in records)
        )

    def _forward_padded_batch(self, batch: PaddedBatch) -> dict[str, Tensor]:
        erpn, image_count, batch = self.proposal_generator, len(batch.images), batch.to(self.device)
        needs_samples = erpn.begin_step(batch.targets)
        inputs = batch.images, batch.sizes_wh, batch.targets, get_random_key(self.device)
        with begin_graph_step(self):
            # Separate graphs with and without samples would double the compilation time.
            outputs = self._compute_losses(self, *inputs, needs_samples or self.is_compiled)
            losses = outputs.losses
            if outputs.is_compiled:
                losses = {name: loss.clone() for name, loss in losses.items()}
                all_reduce_running_means(self.roi_heads)
            statistics = outputs.statistics.tolist()  # the only synchronization of the iteration
            erpn.end_step(statistics[:2], outputs.first_stage.samples if needs_samples else None)
        log_roi_statistics(statistics[2:], image_count)
        return losses

    def _predict_instances(
        self, records: Records, device: torch.device
    ) -> list[dict[str, Instances]]:
        images = self.preprocess_image(records)
        features = self.backbone(images.tensor)
        proposals, _ = self.proposal_generator(images, features, None)
        detections, _ = self.roi_heads(images, features, proposals, None)

        outputs = []
        for record, *image_outputs in zip(records, detections, proposals, strict=True):
            input_height, input_width = image_outputs[0].image_size
            output_size = record.get("height", input_height), record.get("width", input_width)
            instances, image_proposals = (
                detector_postprocess(x, *output_size).to(device) for x in image_outputs
            )
            outputs.append({"instances": instances, "proposals": image_proposals})
        return outputs


def get_collate_function(model: Any) -> Callable[[Records], PaddedBatch] | None:
    """Return the `collate_fn` of any model. Other classes, also subclasses, may need records."""
    return model.get_collate_function() if type(model) is RCNNWithProposals else None
