"""`make gpu-check`, on the CPU."""

import json

import pytest
from gpu_check import correctness
from gpu_check.__main__ import main

from fgrpo.model import attention


@pytest.mark.slow
def test_every_check_passes_and_is_written_to_one_file(tmp_path):
    assert main(["--device", "cpu", "--shape", "tiny", "--out", str(tmp_path / "check.json")]) == 0
    results = json.loads((tmp_path / "check.json").read_text())
    assert list(results) == ["machine", *correctness.CHECKS, "step", "vllm"]
    step = results["step"]
    assert min(step["step_seconds"], step["peak_gb"]) > 0
    assert all(any("mm" in row["name"] for row in rows) for rows in step["profile"].values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_masked_kernel_with_a_nan_gradient_fails_it(monkeypatch, dtype):
    attend, lengths = attention.scaled_dot_product_attention, []

    def faulty(query, key, value, attn_mask, **options):
        if attn_mask is not None and query.requires_grad and key.shape[2] % 128 == 64:
            lengths.append(key.shape[2])
            query.register_hook(lambda gradient: gradient * float("nan"))
        return attend(query, key, value, attn_mask=attn_mask, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", faulty)
    assert not correctness.against_plain("cpu", dtype, 0, True, False)["passed"]
    assert lengths
