import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import fast_detector, generate, tokens_of

from decode import Detector, cpu


@pytest.mark.parametrize("seed", range(5))
def test_a_product_is_that_of_torch_in_any_layout(seed):
    torch.manual_seed(seed)
    rows, width = torch.randint(1, 9, ()).item(), torch.randint(128, 200, ()).item()
    weight, x = torch.randn(130, width), torch.randn(width, 3, rows, 2).permute(3, 2, 1, 0)
    with torch.no_grad():
        for each in (x, x.contiguous(), x[0, :, 1], x[:, :1].expand(2, 4, 3, width)):
            for bias in (None, torch.randn(130)):
                torch.testing.assert_close(
                    cpu.linear(each, weight, bias), F.linear(each, weight, bias), atol=1e-4, rtol=0
                )


@pytest.mark.parametrize("make", [Detector, fast_detector])
def test_the_short_cuts_change_no_token_and_leave_the_model_as_it_was(trained, monkeypatch, make):
    florence, processor, pixels = trained
    expected = generate(make(florence, processor, fast=False), pixels)
    monkeypatch.setattr(cpu, "SMALLEST_SIDE", 1)
    monkeypatch.setattr(cpu, "PIXELS_AT_ONCE", 2 * 32**2)
    outputs = generate(make(florence, processor), pixels)
    assert tokens_of(outputs) == tokens_of(expected)
    for ours, plain in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(ours.chances, plain.chances, atol=1e-3)
    assert not any("forward" in vars(module) for module in florence.modules())
