import pytest
import torch

from erpn_d2.config import auto_config
from erpn_d2.engine import Predictor, Run, evaluate, train
from tests.engine.helpers import TINY_LAZY_OVERRIDES, copy_run, train_tiny_run


@pytest.mark.parametrize("is_lazy", [False, True])
def test_commands_compile_only_on_request(tiny_dataset, tmp_path, compiled_functions, is_lazy):
    if is_lazy:
        options = {"config": "erpn_R_18.py", "steps": 1, "device": "cpu"}
        train(tiny_dataset, tmp_path, TINY_LAZY_OVERRIDES, compile=True, **options)
    else:
        train_tiny_run(tiny_dataset, tmp_path, steps=1, compile=True)
    image = tiny_dataset / "val" / "0000.jpg"
    Predictor(tmp_path, device="cpu")(image)
    assert compiled_functions == {"compute_losses"}

    for call, name in [
        (lambda: train(tiny_dataset, tmp_path, steps=2, resume=True), "compute_losses"),
        (lambda: Predictor(tmp_path, device="cpu", compile=True)(image), "predict_padded"),
        (lambda: evaluate(tmp_path, device="cpu", compile=True), "predict_padded"),
    ]:
        compiled_functions.clear()
        call()
        assert compiled_functions == {name}


def test_mixed_precision_is_default_only_on_gpu(device, tiny_dataset, tmp_path):
    run = train_tiny_run(tiny_dataset, tmp_path, steps=1, device=device)
    assert run.load_config(device=device).amp_enabled == (device == "cuda")
    assert run.load_config(device="cpu").amp_enabled is False
    predictor = Predictor(tmp_path, device=device)
    (dtype,) = {p.dtype for p in predictor.model.roi_heads.box_head.parameters()}
    assert dtype == (torch.float16 if device == "cuda" else torch.float32)
    assert predictor(tiny_dataset / "val" / "0000.jpg")["instances"].scores.dtype == torch.float32


def test_run_keeps_precision_on_same_device_type(trained_run, tmp_path, monkeypatch):
    monkeypatch.setattr(auto_config, "resolve_device", lambda name: name)
    stored = Run.open(copy_run(trained_run, tmp_path))
    config = stored.load_config(device="cuda")
    assert config.amp_enabled is True
    assert stored.load_config(["SOLVER.AMP.ENABLED", False], device="cuda").amp_enabled is False
    config.amp_enabled = False
    stored.save(config)
    assert stored.load_config(device="cuda").amp_enabled is False
