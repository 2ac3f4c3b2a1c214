import pytest

from erpn_d2.checkpoint.safe_loading import check_targets
from erpn_d2.config.loading import load_config, open_stored_config
from erpn_d2.config.settings import ALL_SETTINGS, Settings
from erpn_d2.engine.configs import PRESETS
from erpn_d2.modeling import TimmTrunk

DEFAULT_PRESETS = ["erpn_R_18.yaml", "erpn_R_18.py"]


@pytest.mark.parametrize("preset", DEFAULT_PRESETS)
def test_misspelled_setting_raises(preset):
    config = load_config(preset)
    with pytest.raises(AttributeError, match="max_itr"):
        _ = config.max_itr
    with pytest.raises(AttributeError, match="max_itr"):
        config.max_itr = 5


def test_yaml_and_lazy_keys_of_each_setting_have_equal_values():
    yaml_config, lazy_config = map(load_config, DEFAULT_PRESETS)
    missing_settings = set()
    for setting in ALL_SETTINGS:
        yaml_value, lazy_value = yaml_config.get_value(setting), lazy_config.get_value(setting)
        assert (yaml_value is None) == (setting.yacs_key is None), setting
        if setting.lazy_key and lazy_value is None:
            missing_settings.add(setting)
        elif setting.lazy_key and setting.yacs_key and setting != Settings.test_datasets:
            assert lazy_value == pytest.approx(yaml_value), setting
    assert missing_settings == {
        Settings.backbone_multiplier,
        Settings.weight_averaging,
        Settings.keep_best,
        Settings.jitter,
        Settings.filter_empty,
        Settings.cudnn_benchmark,
        Settings.mask_on,
        Settings.mask_format,
        Settings.keypoint_on,
        Settings.num_keypoints,
        Settings.keypoint_sigmas,
    }


def test_yaml_override_values_are_coerced():
    config = load_config()
    config.merge_overrides(
        ["SOLVER.BASE_LR", "1", "INPUT.MIN_SIZE_TRAIN", "416", "SOLVER.AMP.ENABLED=true"]
    )
    assert (config.learning_rate, config.min_size_train, config.amp_enabled) == (1.0, (416,), True)


@pytest.mark.parametrize(
    "override",
    [
        "train.max_itr=5",
        "model.roi_head.num_classes=3",
        "model.backbone.out_chanels=8",
        "model.backbone.bottom_up._target_=erpn_d2.modeling.TimTrunk",
        "SEED",
    ],
)
def test_misspelled_lazy_override_raises(override):
    with pytest.raises(ValueError, match=override.partition("=")[0]):
        load_config("erpn_R_18.py").merge_overrides([override])


def test_lazy_override_can_add_constructor_argument():
    config = load_config("erpn_R_18.py")
    config.merge_overrides(["model.proposal_generator.min_box_size=2"])
    assert config.cfg.model.proposal_generator.min_box_size == 2


@pytest.mark.parametrize(
    "override",
    [
        "model.backbone.bottom_up._target_=erpn_d2.modeling.TimmTrunk",
        "model.backbone.bottom_up={_target_:erpn_d2.modeling.TimmTrunk,name:resnet18}",
    ],
)
def test_target_override_removes_arguments_of_previous_target(override):
    config = load_config("erpn_R_50.py")
    config.merge_overrides(["train.device=cpu", "model.backbone.bottom_up.freeze_at=1", override])
    assert config.cfg.model.backbone.bottom_up.freeze_at == 1
    assert isinstance(config.build_model().backbone.bottom_up, TimmTrunk)


@pytest.mark.parametrize("preset", DEFAULT_PRESETS)
def test_dump_omits_compile_key_unless_enabled(preset):
    """Otherwise the digests that released runs have stored would no longer match."""
    config = load_config(preset)
    assert "compile" not in config.dump().lower()
    config.compile = True
    assert "compile: true" in config.dump().lower()


def test_lazy_presets_reload_from_dump_without_trust(tmp_path):
    presets = [path for path in PRESETS.rglob("*.py") if path.with_suffix(".yaml").exists()]
    assert len(presets) >= 6
    for preset in presets:
        (tmp_path / "config.yaml").write_text(load_config(preset).dump())
        cfg = open_stored_config(tmp_path / "config.yaml").cfg
        check_targets([cfg.model, cfg.optimizer, cfg.lr_multiplier, cfg.dataloader.train], preset)


def test_dumping_lambda_raises():
    config = load_config("erpn_R_18.py")
    config.cfg.model.backbone.norm = lambda channels: None
    with pytest.raises(ValueError, match=r"cannot store model.backbone.norm"):
        config.dump()


def test_yaml_file_accepts_equivalent_numbers_and_rejects_repeated_keys(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("SOLVER: {WEIGHT_DECAY: 0, MAX_ITER: 1e4}\nINPUT: {MIN_SIZE_TRAIN: 320}\n")
    config = load_config(path)
    assert (config.weight_decay, config.max_iter, config.min_size_train) == (0, 10_000, (320,))
    path.write_text(path.read_text() + "SOLVER: {BASE_LR: 0.1}\n")
    with pytest.raises(ValueError, match="SOLVER is on lines 1 and 3"):
        load_config(path)
