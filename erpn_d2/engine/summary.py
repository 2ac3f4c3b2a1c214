"""Summaries of a run for the terminal and the report, which may be shared, so without paths."""

from pathlib import Path

from detectron2.utils import comm
from torch import nn

from ..config.adapter import ConfigAdapter
from ..config.auto_config import count_train_images
from ..config.recipe import ADAMW
from ..config.settings import get_max_edge_length
from ..data.splits import RegisteredSplits
from ..modeling.backbone.imagenet import SCHEME
from ..utils.text import format_count


def summarize_data(
    config: ConfigAdapter, splits: RegisteredSplits, train_image_count: int | None = None
) -> dict[str, str]:
    """Summarize the dataset. `train_image_count` is for a job that uses only some images."""
    spec, class_count = splits.spec, format_count(len(splits.classes), "class", "classes")
    summary = splits.train_summary
    image_count = train_image_count or count_train_images(config, summary)
    train_images = f"{format_count(image_count, 'image')} of {spec.train}"
    if summary.empty_image_count and image_count == summary.image_count:
        train_images += f", {summary.empty_image_count:,} of them without objects"
    eval_source = f"of {spec.test}" if spec.test else f"held out of {spec.train}"
    validation = f"{format_count(len(spec.validation), 'other image')} of {spec.validation_split}"
    return {
        "Dataset": f"{Path(spec.path).name}, {class_count}",
        "Training set": train_images,
        **({"Validation set": validation} if spec.validation else {}),
        "Evaluation set": f"{format_count(splits.eval_summary.image_count, 'image')} {eval_source}",
    }


def summarize_model(config: ConfigAdapter, model: nn.Module) -> dict[str, str]:
    """Summarize the architecture, the input and the top-k limits."""
    modules = [getattr(model, n, None) for n in ("backbone", "proposal_generator", "roi_heads")]
    names = ", ".join(type(module).__name__ for module in modules if module is not None)
    names = names or type(model).__name__
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    summary = {"Model": f"{names}; {parameter_count / 1e6:.1f} M parameters"}
    summary |= _summarize_input(config)
    limits = [
        format_count(limit, noun)
        for limit, noun, module in (
            (config.post_nms_topk_test, "proposal", modules[1]),
            (config.detections_per_image, "detection", modules[2]),
        )
        if module is not None and limit
    ]
    return summary | (
        {"Limits": f"{' and '.join(limits)} per {'tile' if config.slicing else 'image'}"}
        if limits
        else {}
    )


def summarize_schedule(config: ConfigAdapter) -> dict[str, str]:
    """Summarize the input, the initial weights and the training schedule."""
    schedule = (
        f"{format_count(config.max_iter, 'iteration')}, batch size {config.batch_size}, "
        f"{format_optimizer(config)} at learning rate {config.learning_rate}"
        f"{', jitter' if config.jitter else ''}{', mixed precision' if config.amp_enabled else ''}"
    )
    return _summarize_input(config) | {
        "Initial weights": _describe_weights(config),
        "Schedule": schedule,
    }


def _describe_weights(config: ConfigAdapter) -> str:
    name = config.timm_name if config.weights == SCHEME else None
    return f"{config.weights or 'random'}{name or ''}"


def format_optimizer(config: ConfigAdapter) -> str:
    return {"": "SGD", "SGD": "SGD", ADAMW: "AdamW"}.get(config.optimizer.upper(), "its optimizer")


def _summarize_input(config: ConfigAdapter) -> dict[str, str]:
    processes = f", {comm.get_world_size()} processes" if comm.get_world_size() > 1 else ""
    summary = {"Device": f"{config.device}{processes}{', compiled' if config.compile else ''}"}
    if config.min_size_test:
        summary["Input"] = f"short edge of {get_max_edge_length(config.min_size_test)} pixels"
    if slicing := config.slicing:
        summary["Input"] = (
            f"tiles of {slicing.tile_size} pixels, scaled by {slicing.scale:.2f}"
            f"{', and the whole image' if slicing.has_large_objects else ''}"
        )
    if config.backbone_name == "DFPN":
        summary["DFPN stride"] = str(config.out_stride)
    return summary
