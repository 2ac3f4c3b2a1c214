"""A model with preloaded inputs, for benchmarking."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from detectron2.data import DatasetCatalog, DatasetMapper
from detectron2.data.transforms import Resize
from detectron2.utils.events import EventStorage
from torch import nn

from ..checkpoint.weights import PretrainedCheckpointer, find_local_checkpoint
from ..config.adapter import ConfigAdapter
from ..data.splits import DatasetSource, has_gt_boxes
from ..engine.optimization import TrainingStep
from ..inference.acceleration import accelerate
from ..inference.mixed_precision import cast_weights_to_half
from ..modeling.backbone.base import set_cache_mode
from ..modeling.meta_arch.compilation import (
    EAGER_CALL_LIMIT,
    disable_compilation,
    set_forward_compiled,
)
from ..modeling.meta_arch.rcnn import get_collate_function
from ..run_directory import Run
from .profiling import measure_peak_memory, time_calls

IMAGE_COUNT = 16


class Workload:
    """A model and 16 images that are already decoded, resized and pinned, so only it is timed.

    Inference runs on an accelerated copy, as in `Predictor`. Training runs on another copy, with
    batches collated as in `erpn train`.

    Args:
        config: gives the device, precision, optimizer and training batch size.
        model: the model of `config`, with its weights.
        dataset_name: a registered dataset. Its first images with boxes are used.
        input_size: the (H, W) to resize each image to; by default the config's test resize.
    """

    def __init__(
        self,
        config: ConfigAdapter,
        model: nn.Module,
        dataset_name: str,
        input_size: tuple[int, int] | None = None,
    ) -> None:
        self.config, self.device = config, torch.device(config.device)
        self.model: Any = model.eval()
        set_cache_mode(model, "never")  # its few images would always hit
        # Iteration 0 would start fine-tuning. At iteration 1, each step collects SVM samples.
        self.storage = EventStorage(1)
        resize = [Resize(input_size)] if input_size else config.build_test_augmentations()
        mapper = DatasetMapper(
            True,
            augmentations=resize,
            image_format=config.image_format,
            use_instance_mask=bool(config.mask_on),
            instance_mask_format=config.mask_format or "polygon",
            use_keypoint=bool(config.keypoint_on),
        )
        labeled_records = filter(has_gt_boxes, DatasetCatalog.get(dataset_name))
        self.records = [mapper(record) for record in itertools.islice(labeled_records, IMAGE_COUNT)]
        for record in self.records:
            record["image"] = self._pin_memory(record["image"])
        self._record_iterator = itertools.cycle(self.records)
        self._training_batches = itertools.cycle(self._generate_training_batches())

    @classmethod
    def from_config(
        cls, config: ConfigAdapter, dataset_name: str, input_size: tuple[int, int] | None = None
    ) -> Self:
        """Build the model of `config`, and load the config's initial weights."""
        model, weights = config.build_model(), config.weights or ""
        path = find_local_checkpoint(weights)  # `weights` may be a run directory
        PretrainedCheckpointer(model).load_pretrained(str(path or weights))
        return cls(config, model, dataset_name, input_size)

    @classmethod
    def from_run(
        cls,
        run: Run,
        overrides: Sequence[Any] = (),
        *,
        device: str | None = None,
        trust: bool = False,
        compile: bool | None = None,
        dataset_name: str | None = None,
        input_size: tuple[int, int] | None = None,
    ) -> Self:
        """Load a trained run. `dataset_name` defaults to its training set."""
        if dataset_name is None:
            if run.data is None:
                raise ValueError(f"{run.folder} does not record its dataset. Pass dataset_name.")
            dataset_name = DatasetSource(run.data.path).register_train_set(run.data)
        config = run.load_config(overrides, device, trust, compile)
        return cls(config, run.load_model(config), dataset_name, input_size)

    @functools.cached_property
    def accelerated_model(self) -> Any:
        return self._build_accelerated_model()

    @functools.cached_property
    def training_step(self) -> TrainingStep:
        model = copy.deepcopy(self.model)
        optimizer = self.config.build_optimizer(model)
        for group in optimizer.param_groups:
            group["lr"] = 0.0  # the same cost, with constant weights
        return TrainingStep(model, optimizer, bool(self.config.amp_enabled))

    @property
    def warmup_call_count(self) -> int:
        """A GPU selects kernels at a shape's first call, and records its graph at the second."""
        if self.config.compile:
            has_one_shape = len({record["image"].shape for record in self.records}) == 1
            return EAGER_CALL_LIMIT + 3 * (1 if has_one_shape else IMAGE_COUNT)
        return IMAGE_COUNT if self.device.type == "cuda" else 1

    @torch.no_grad()
    def run_inference(self, batch_size: int = 1, model: nn.Module | None = None) -> Any:
        """Run `model`, by default `accelerated_model`, on the next `batch_size` images."""
        with self._autocast():
            inputs = [{"image": record["image"]} for record in self._get_next_batch(batch_size)]
            return (model or self.accelerated_model)(inputs)

    def run_training_step(self) -> None:
        """Run the forward pass, the backward pass and the optimizer on the next batch."""
        with self.storage:
            self.training_step(next(self._training_batches))

    def refit_svm(self) -> None:
        """Run a worst-case refit: a full bank and a full search. Run a training step first."""
        if (refiner := self._get_refiner()) is not None:
            bank = refiner.fitter.bank
            while len(bank) < bank.capacity:
                bank.add({name: rows.clone() for name, rows in bank.get_samples().items()})
            refiner.scorer.fitted.zero_()
            refiner.refit(1)

    def build_backbone_step(
        self, batch_size: int = 1, *, is_training: bool = False, compile: bool = False
    ) -> Callable[[], None]:
        """Return a function that runs only the ResNet, on a normalized batch on the device."""
        model = self.model if is_training else self.accelerated_model
        backbone = copy.deepcopy(model.backbone.bottom_up).train(is_training)
        set_forward_compiled(backbone, compile)
        images = model.preprocess_image(self._get_next_batch(batch_size)).tensor

        def run_backbone() -> None:
            if compile:
                torch.compiler.cudagraph_mark_step_begin()
            with self._autocast(), torch.set_grad_enabled(is_training):
                *_, last_feature_map = backbone(images).values()
            if is_training:
                last_feature_map.float().mean().backward()
                backbone.zero_grad()

        return run_backbone

    def measure_refit_seconds(self) -> float:
        """Return the time of `refit_svm`, amortized over the iterations between two refits."""
        if (refiner := self._get_refiner()) is None:
            return 0.0
        if self.device.type == "cuda":
            self.refit_svm()  # loads the solver's kernels
        period = min(refiner.fitter.settings.period, self.config.max_iter)
        return time_calls(self.refit_svm, 1, self.device) / period

    def measure_training_memory(self) -> int:
        """Return the peak tensor bytes of a training step, with weights and optimizer state."""
        optimizer_states = self.training_step.optimizer.state.values()
        persistent_values = list(self.model.state_dict().values())
        persistent_values += [value for state in optimizer_states for value in state.values()]
        peak_bytes = measure_peak_memory(self.run_training_step, self.device)
        return peak_bytes + sum(v.nbytes for v in persistent_values if torch.is_tensor(v))

    def measure_inference_memory(self, is_accelerated: bool) -> int:
        """Return the peak tensor bytes for one image, with every cached layout of the weights."""

        def run_new_copy() -> None:
            model = self._build_accelerated_model() if is_accelerated else copy.deepcopy(self.model)
            for _ in range(2):  # the first call caches the packed weights
                self.run_inference(model=model)

        return measure_peak_memory(run_new_copy, self.device)

    def disable_compilation(self) -> None:
        """Call this before measuring memory, which CUDA graphs hide from torch's statistics."""
        for model in self.model, self.accelerated_model, self.training_step.model:
            disable_compilation(model)

    def _get_refiner(self) -> Any:
        generator = getattr(self.training_step.model, "proposal_generator", None)
        return getattr(generator, "refiner", None)

    def _build_accelerated_model(self) -> Any:
        model = accelerate(self.model)
        if self.config.amp_enabled and self.device.type == "cuda":
            cast_weights_to_half(model)
        return model

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, enabled=bool(self.config.amp_enabled))

    def _pin_memory(self, data: Any) -> Any:
        return data.pin_memory() if self.device.type == "cuda" else data

    def _get_next_batch(self, batch_size: int) -> list[dict[str, Any]]:
        return list(itertools.islice(self._record_iterator, batch_size))

    def _generate_training_batches(self) -> Iterator[Any]:
        batch_size, collate = self.config.batch_size, get_collate_function(self.training_step.model)
        batch_count = max(1, IMAGE_COUNT // batch_size)
        records = itertools.islice(itertools.cycle(self.records), batch_count * batch_size)
        batches = [list(batch) for batch in itertools.batched(records, batch_size)]
        yield from [self._pin_memory(collate(batch)) for batch in batches] if collate else batches
