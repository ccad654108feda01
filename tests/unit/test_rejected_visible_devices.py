"""Values of a task's CUDA_VISIBLE_DEVICES. Each result is what libcuda 550.163.01 gave on simulated GPUs."""

import pytest

from isolators.base import log
from isolators.errors import Invalid
from isolators.gpu.model import Gpu
from isolators.gpu.visibility import cuda_visible_devices

GPUS = [Gpu(index=index, uuid=f"GPU-{start}0000") for index, start in enumerate(("aa11", "aa22", "bb33"))]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        *(
            (value, "twice, so CUDA would fail with error 101")
            for value in ("0,0", "0,1,0", "0,00", "0, 0", "0,0,7", "0,1,2,0", "GPU-b,GPU-bb")
        ),
        ("GPU-aa", "error 100: GPU-aa is the start of several"),
        ("gpu-b", "error 100: gpu-b does not start with capitals"),
    ],
)
def test_a_value_that_cuda_rejects_is_refused_with_the_reason(value, reason):
    with pytest.raises(Invalid, match=reason):
        cuda_visible_devices(GPUS, value, as_uuids=False)


@pytest.mark.parametrize(
    ("value", "warning"),
    [
        *((value, None) for value in ("0,-1,0", "0,7,0", "0,,0", "GPU-B", "GPU-aa1")),
        ("GPU-b,GPU-aa,GPU-aa1", "only up to GPU-aa, which is the start of several"),
        ("2,GPU-b", "only up to GPU-b, which mixes UUIDs with positions"),
        ("GPU-b,0", "only up to 0, which mixes UUIDs with positions"),
    ],
)
def test_a_value_that_cuda_accepts_stands_with_a_warning_if_it_loses_a_gpu(value, warning):
    with log.shown_by((lines := []).append):
        assert cuda_visible_devices(GPUS, value, as_uuids=False) == value
    assert [warning in line for line in lines] == ([True] if warning else [])
