"""A box head that converges in few iterations."""

from typing import Any

from detectron2.config import configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from detectron2.modeling.roi_heads import FastRCNNConvFCHead

from .centering import Centering


@ROI_BOX_HEAD_REGISTRY.register()
class CentredBoxHead(FastRCNNConvFCHead):
    """`FastRCNNConvFCHead`, with the same arguments and parameters, after a `Centering` layer."""

    @configurable
    def __init__(self, input_shape: ShapeSpec, **kwargs: Any) -> None:
        super().__init__(input_shape, **kwargs)
        # `nn.Sequential.insert` would renumber the layers, whose names are state_dict keys.
        layers = dict(self.named_children())
        self._modules.clear()
        self._modules.update(centring=Centering(input_shape.channels), **layers)
