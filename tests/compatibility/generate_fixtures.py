"""Write fixtures/format_v1 with the code of the release, commit 6eb10f8.

Never regenerate the fixtures to make a test pass: they represent files that users already have.
From the repository root, with Detectron2 installed (a few minutes on one CPU core):

    mkdir /tmp/erpn-release && git archive 6eb10f8 | tar -x -C /tmp/erpn-release
    OMP_NUM_THREADS=1 PYTHONPATH=/tmp/erpn-release \\
        python tests/compatibility/generate_fixtures.py /tmp/erpn-release

The commands run in /tmp/erpn-fixtures, which must not exist. Their outputs are stored unchanged,
except that checkpoints are packed (see fixture_format.py), logs are omitted, and HTML pages are
truncated to zero bytes, as only their existence is ever checked.

This script imports internal modules of the release, so it need not run with later versions.
"""

import json
import math
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import torch
import yaml
from detectron2.config import LazyConfig, instantiate
from fixture_format import (
    DATASET_NAME,
    FIXTURE_DIRECTORY,
    compute_digest,
    find_targets,
    generate_values,
    get_state_shapes,
    list_validation_images,
    pack_checkpoint,
    serialize_output,
)
from PIL import Image

import erpn_d2

WORKING_DIRECTORY = Path("/tmp/erpn-fixtures")
INTERRUPTED_AFTER = 117  # optimizer steps, of 120

SHARED_OVERRIDES = """
    INPUT.MIN_SIZE_TEST 96 DATALOADER.NUM_WORKERS 0 TEST.DETECTIONS_PER_IMAGE 12
    MODEL.RPN.POST_NMS_TOPK_TEST 20 MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 32
"""
YAML_OVERRIDES = f"""
    {SHARED_OVERRIDES} MODEL.WEIGHTS resnet.pth MODEL.BACKBONE.FREEZE_AT 5 SOLVER.BASE_LR 0.01
    MODEL.DFPN.LEVEL_CHANNELS 8 MODEL.DFPN.OUT_CHANNELS 16 MODEL.FPN.OUT_CHANNELS 8
    MODEL.RPN.CONV_DIMS [40] MODEL.ERPN.FITTED_ANCHORS.PER_POSITION 2
    MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION 4 MODEL.ROI_BOX_HEAD.FC_DIM 32
    MODEL.ERPN.SVM.BANK_IMAGES 12 MODEL.ERPN.SVM.MAX_SAMPLES 128
    MODEL.ERPN.SVM.SEARCH_SAMPLES 64 MODEL.ERPN.SVM.PERIOD 100
"""
LAZY_OVERRIDES = """
    train.init_checkpoint=resnet.pth model.backbone.bottom_up.freeze_at=5 optimizer.lr=0.01
    dataloader.test.mapper.augmentations.0.short_edge_length=96 dataloader.train.num_workers=0
    model.backbone.level_channels=8 model.backbone.out_channels=16
    model.proposal_generator.head.conv_dims=[40] model.proposal_generator.post_nms_topk.1=20
    model.proposal_generator.anchor_generator.per_position=2
    model.proposal_generator.refiner.bank_images=12 model.proposal_generator.refiner.period=100
    model.proposal_generator.refiner.max_samples=128
    model.proposal_generator.refiner.search_samples=64
    model.roi_heads.batch_size_per_image=32 model.roi_heads.box_pooler.output_size=4
    model.roi_heads.box_head.fc_dims=[32,32] model.roi_heads.box_predictor.test_topk_per_image=12
"""
# The architecture is the preset's. This learning rate leaves the seeded float32 parameters
# unchanged and no momentum is stored. `paper_warmup`, which is not stored, converges the batch norm
# statistics; `paper_run` fits the SVM in one step, which keeps its sample bank small. The search
# ranges exclude narrow kernels, whose decision values are nearly constant.
PAPER_OVERRIDES = f"""
    {SHARED_OVERRIDES} SOLVER.BASE_LR 1e-30 SOLVER.MOMENTUM 0.0 SOLVER.IMS_PER_BATCH 1
    MODEL.ERPN.SVM.SWARM.GAMMA_RANGE (0.5,2.0) MODEL.ERPN.SVM.SWARM.C_RANGE (1.0,10.0)
"""
_TRAIN = f"train {DATASET_NAME} --config-file"
_TRAIN_PAPER = f"{_TRAIN} paper/erpn_VGG16.yaml {PAPER_OVERRIDES}"
COMMANDS = {
    name: [*command.split(), "--output", name, "--device", "cpu"]
    for name, command in {
        "yaml_run": f"{_TRAIN} erpn_R_18.yaml --steps 200 {YAML_OVERRIDES}",
        "lazy_run": f"{_TRAIN} erpn_R_18.py --steps 200 {LAZY_OVERRIDES}",
        "unfinished_yaml_run": f"{_TRAIN} erpn_R_18.yaml --steps 120 {YAML_OVERRIDES}",
        "unfinished_lazy_run": f"{_TRAIN} erpn_R_18.py --steps 120 {LAZY_OVERRIDES}",
        "refitted_yaml_run": f"refit yaml_run {DATASET_NAME}",
        "refitted_lazy_run": f"refit lazy_run {DATASET_NAME}",
        "paper_warmup": f"{_TRAIN_PAPER} --steps 30 MODEL.WEIGHTS vgg.pth "
        "MODEL.ERPN.SVM.ENABLED False",
        "paper_run": f"{_TRAIN_PAPER} --steps 1 MODEL.WEIGHTS paper_warmup",
        "comparison": f"compare {DATASET_NAME} --steps 120 {YAML_OVERRIDES}",
    }.items()
}
# The `erpn` command, which sends itself SIGINT during optimizer step number argv[1] (0: never).
LAUNCHER = """
import itertools, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook
from erpn_d2.cli import main

last_step, steps = int(sys.argv.pop(1)), itertools.count(1)
register_optimizer_step_post_hook(
    lambda *_: signal.raise_signal(signal.SIGINT) if next(steps) == last_step else None
)
main()
"""


def write_json(path, value):
    """Write indented JSON with each list of numbers on one line."""
    text = json.dumps(value, indent=1)
    text = re.sub(r"\[[-+\d.e,\s]+\]", lambda match: json.dumps(json.loads(match[0])), text)
    path.write_text(text + "\n")


def write_dataset():
    """The validation images are PNG files, because JPEG decoders differ in their rounding."""
    from erpn_d2.data.scenes import write_scenes

    directory = WORKING_DIRECTORY / DATASET_NAME
    write_scenes(directory, {"train": 24, "val": 3}, height=96, width=128)
    for path in list((directory / "val").iterdir()):
        Image.open(path).save(path.with_suffix(".png"))
        path.unlink()
    annotations = directory / "annotations" / "instances_val.json"
    annotations.write_text(annotations.read_text().replace(".jpg", ".png"))


def choose_value_range(key, tensor):
    if tensor.dim() == 1:
        return (0.7, 1.1) if key.endswith(("weight", "running_var")) else (-0.1, 0.1)
    gain = 0.05 if re.search("anchor_deltas|bbox_pred", key) else 1.0
    gain = 0.7 if re.search(r"\.res\d\.", key) else gain
    bound = round(gain * math.sqrt(6 / tensor[0].numel()), 6)
    return -bound, bound


def write_initial_weights(preset, file_name, trunk_only):
    """Write seeded weights. Return the arguments of `generate_values` by storage digest."""
    from erpn_d2.engine.configs import load_config

    config = load_config(preset)
    config.override(["MODEL.DEVICE", "cpu", "MODEL.ROI_HEADS.NUM_CLASSES", 3])
    model = config.build_model()
    tensors = model.state_dict() if trunk_only else dict(model.named_parameters())
    state, arguments_by_digest = {}, {}
    for key, tensor in tensors.items():
        if trunk_only and not key.startswith("backbone.bottom_up."):
            continue
        offset = zlib.crc32(key.encode()) % 1_000_000
        arguments = [offset, tensor.numel(), *choose_value_range(key, tensor)]
        values = generate_values(*arguments)
        # With the model's own strides, the storage in a checkpoint equals `values`.
        state[key] = torch.from_numpy(values).as_strided(tensor.shape, tensor.stride())
        arguments_by_digest[compute_digest(values.tobytes())] = arguments
    torch.save({"model": state}, WORKING_DIRECTORY / file_name)
    return arguments_by_digest


def run_command(name):
    last_step = INTERRUPTED_AFTER if name.startswith("unfinished") else 0
    command = [sys.executable, "-c", LAUNCHER, str(last_step), *COMMANDS[name]]
    subprocess.run(command, cwd=WORKING_DIRECTORY, check=not last_step)


def store_directory(name, arguments_by_digest):
    for source in (WORKING_DIRECTORY / name).rglob("*"):
        destination = FIXTURE_DIRECTORY / source.relative_to(WORKING_DIRECTORY)
        if source.is_dir() or source.name == "log.txt":
            continue
        destination.parent.mkdir(parents=True, exist_ok=True)
        if source.suffix == ".pth":
            pack_checkpoint(source, destination.with_suffix(".pth.xz"), arguments_by_digest)
        else:
            destination.write_bytes(b"" if source.suffix == ".html" else source.read_bytes())


def store_expected_outputs(run_directory):
    from erpn_d2.engine import Predictor

    if (run_directory / "model_latest.pth").exists():
        shutil.copy(run_directory / "model_latest.pth", run_directory / "model_final.pth")
    predictor = Predictor(run_directory, device="cpu")
    if refiner := getattr(predictor.model.proposal_generator, "refiner", None):
        scorer = refiner.scorer
        assert scorer.fitted and scorer.weight > 0, f"The SVM of {run_directory} has no effect"
    outputs = predictor(list_validation_images(), proposals=True)
    path = FIXTURE_DIRECTORY / "expected" / f"{run_directory.relative_to(WORKING_DIRECTORY)}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, [serialize_output(output) for output in outputs])


def store_lazy_presets(release_directory):
    from erpn_d2.engine.configs import load_config

    directory, presets = FIXTURE_DIRECTORY / "lazy_presets", release_directory / "configs"
    directory.mkdir()
    for preset in [*presets.glob("*.py"), *presets.glob("paper/*.py")]:
        path = directory / f"{preset.stem}.yaml"
        path.write_text(load_config(preset).dump())
        model = instantiate(LazyConfig.load(str(path)).model)
        write_json(path.with_suffix(".shapes.json"), get_state_shapes(model))
    configs = [yaml.safe_load(path.read_text()) for path in FIXTURE_DIRECTORY.rglob("*.yaml")]
    write_json(FIXTURE_DIRECTORY / "lazy_targets.json", sorted(find_targets(configs)))


def main():
    release_directory = Path(sys.argv[1]).resolve()
    if not Path(erpn_d2.__file__).resolve().is_relative_to(release_directory):
        sys.exit(f"erpn_d2 is {erpn_d2.__file__}; set PYTHONPATH to {release_directory}")
    WORKING_DIRECTORY.mkdir()
    write_dataset()
    arguments_by_digest = write_initial_weights("erpn_R_18.yaml", "resnet.pth", True)
    arguments_by_digest |= write_initial_weights("paper/erpn_VGG16.yaml", "vgg.pth", False)
    for name in COMMANDS:
        run_command(name)

    shutil.rmtree(WORKING_DIRECTORY / "paper_warmup")
    shutil.rmtree(FIXTURE_DIRECTORY, ignore_errors=True)
    for directory in filter(Path.is_dir, WORKING_DIRECTORY.iterdir()):
        store_directory(directory.name, arguments_by_digest)
    write_json(FIXTURE_DIRECTORY / "commands.json", COMMANDS)
    for record in sorted(WORKING_DIRECTORY.rglob("run.json")):
        store_expected_outputs(record.parent)
    store_lazy_presets(release_directory)
    shutil.rmtree(WORKING_DIRECTORY)


if __name__ == "__main__":
    main()
