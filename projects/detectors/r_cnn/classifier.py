"""One SVM per class, fitted during training. R: RoIs, K: classes, D: features, S: samples."""

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from erpn_d2.svm import PSOSVM

type Predictions = tuple[Tensor, Tensor, Tensor]  # logits, deltas and (R, D) unit features

_LOGIT_SCALE = 4  # a sample on the margin gets a score of 0.98


class ClassSVMs(nn.Module):
    """The latest samples of each label, and a `PSOSVM`'s solution, in fixed-shape buffers."""

    def __init__(self, label_count: int, feature_count: int, max_samples: int) -> None:
        super().__init__()
        capacity = max(1, max_samples // label_count)
        self.bank = nn.Buffer(torch.zeros(label_count, capacity, feature_count))
        self.counts = nn.Buffer(torch.zeros(label_count, dtype=torch.long))
        self.vectors = nn.Buffer(torch.zeros(label_count * capacity, feature_count))
        self.coefficients = nn.Buffer(torch.zeros(label_count * capacity, label_count))
        self.intercepts = nn.Buffer(torch.zeros(label_count))
        self.gamma = nn.Buffer(torch.zeros(()))  # 0 until the first fit

    def add_samples(self, features: Tensor, labels: Tensor) -> None:
        for label in labels.unique().tolist():
            rows = features[labels == label]
            self.bank[label] = torch.cat([rows, self.bank[label]])[: self.bank.shape[1]]
            self.counts[label] += len(rows)

    def fit(self) -> PSOSVM | None:
        """Fit to the bank, unless it has too few samples. A label without samples scores -inf."""
        is_filled = torch.arange(self.bank.shape[1], device=self.bank.device) < self.counts[:, None]
        samples, labels = self.bank[is_filled], is_filled.nonzero()[:, 0]
        svm = PSOSVM(search_samples=256)
        if len(labels) < svm.folds or len(labels.unique()) < 2:
            return None
        svm.fit(samples, labels)
        coefficients, intercepts = svm.dual_coef_.float(), svm.intercept_.float()
        if len(svm.classes_) == 2:  # one SVM, which is positive for the second label
            signs = coefficients.new_tensor([-1, 1])
            coefficients, intercepts = coefficients[:, None] * signs, intercepts * signs
        self.vectors[: len(samples)] = samples
        self.coefficients.zero_()[: len(samples), svm.classes_] = coefficients
        self.intercepts.fill_(-torch.inf)[svm.classes_] = intercepts
        self.gamma.fill_(svm.best_params_["gamma"])
        return svm

    def forward(self, features: Tensor) -> Tensor:
        """Return the (R, K + 1) decision values."""
        with torch.autocast(features.device.type, enabled=False):
            kernel = torch.exp(-self.gamma * torch.cdist(features, self.vectors) ** 2)  # (R, S)
            return kernel @ self.coefficients + self.intercepts


class SVMOutputLayers(FastRCNNOutputLayers):
    """Trains with softmax, and scores with the SVMs once they are fitted."""

    def __init__(self, cfg: CfgNode, input_shape: ShapeSpec) -> None:
        super().__init__(cfg, input_shape)
        self.period, self.max_iter = cfg.MODEL.ERPN.SVM.PERIOD, cfg.SOLVER.MAX_ITER
        self.svm_head = ClassSVMs(
            self.num_classes + 1, input_shape.channels, cfg.MODEL.ERPN.SVM.MAX_SAMPLES
        )

    def forward(self, x: Tensor) -> Predictions:
        logits, deltas = super().forward(x)
        return logits, deltas, F.normalize(x.detach().float().flatten(1))

    def losses(self, predictions: Predictions, proposals: list[Instances]) -> dict[str, Tensor]:
        if predictions[2].isfinite().all():  # float16 may overflow
            self.svm_head.add_samples(predictions[2], torch.cat([x.gt_classes for x in proposals]))
        iteration_count = get_event_storage().iter + 1
        if iteration_count % self.period == 0 or iteration_count == self.max_iter:
            self.svm_head.fit()
        return super().losses(predictions[:2], proposals)

    def predict_boxes(self, predictions: Predictions, proposals: list[Instances]) -> list[Tensor]:
        return super().predict_boxes(predictions[:2], proposals)

    def predict_probs(self, predictions: Predictions, proposals: list[Instances]) -> list[Tensor]:
        if not self.svm_head.gamma:
            return super().predict_probs(predictions[:2], proposals)
        scores = torch.sigmoid(_LOGIT_SCALE * self.svm_head(predictions[2]))
        return list(scores.split(list(map(len, proposals))))
