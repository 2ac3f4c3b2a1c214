from pathlib import Path

import pytest
import torch

from erpn_d2.layers.kernel_check import cache_kernel_check
from erpn_d2.layers.nms import check_nms_kernel, supports_triton_nms
from erpn_d2.layers.roi_align import supports_triton_roi_align
from tests.engine.helpers import run_python
from tests.helpers import ROOT

triton = pytest.importorskip("triton")

from erpn_d2.layers import triton_nms, triton_roi_align  # noqa: E402

NMS_SIGNATURE = {"boxes": "*fp32", "valid_mask": "*i1", "kept": "*i64", "threshold": "fp32"}
NMS_SIGNATURE |= {"box_count": "i32", "limit": "i32"}
ROI_SIGNATURE = {"rois": "*fp32", "pooled": "*fp16", "height": "i32", "width": "i32"}
ROI_CONSTANTS = {
    "CHANNELS": 128,
    "ROW_COUNT": 7,
    "COLUMN_COUNT": 7,
    "SAMPLING_RATIO": 2,
    "BLOCK_SIZE": 128,
}
KERNELS = {
    "nms": (triton_nms.nms_kernel, NMS_SIGNATURE, {"TILE_SIZE": triton_nms.TILE_SIZE}),
    "roi_align": (
        triton_roi_align.roi_align_kernel,
        {"features": "*fp16", **ROI_SIGNATURE},
        {**ROI_CONSTANTS, "BACKWARD": False},
    ),
    "roi_align_backward": (
        triton_roi_align.roi_align_kernel,
        {"features": "*fp32", **ROI_SIGNATURE},
        {**ROI_CONSTANTS, "BACKWARD": True},
    ),
}


def test_kernels_match_torchvision_in_interpreter():
    path = Path(__file__).with_name("interpreted_kernels.py")
    result = run_python("-m", "pytest", "-q", path, cwd=ROOT, TRITON_INTERPRET="1")
    assert result.returncode == 0, result.stdout[-3000:]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", KERNELS)
def test_kernels_compile_ahead_of_time(name, capability):
    kernel, signature, constants = KERNELS[name]
    signature = signature | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", capability, 32))
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_kernels_pass_checks_on_cuda():
    assert supports_triton_nms(torch.device("cuda", 0))
    assert supports_triton_roi_align(torch.device("cuda", 0))


@pytest.mark.parametrize("kernel", [lambda *_: torch.zeros(3, 500, dtype=torch.long), lambda: None])
def test_incorrect_or_raising_kernel_logs_once_and_is_rejected(
    kernel, monkeypatch, logged_warnings
):
    monkeypatch.setattr(triton_nms, "run_nms_kernel", kernel)
    passes_check = cache_kernel_check("NMS", check_nms_kernel)
    assert [passes_check(torch.device("cpu")) for _ in range(2)] == [False, False]
    (message,) = logged_warnings
    assert "without CUDA graphs" in message
