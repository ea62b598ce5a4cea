import pytest
import torch

from rlloss.functional import ssim


def pair(*shape, dtype=torch.float64):
    x = torch.rand(shape, dtype=dtype)
    return x, (x + 0.2 * torch.randn_like(x)).clamp(0, 1)


@pytest.mark.parametrize("data_range", [1.0, 255.0])
def test_ssim_equals_torchmetrics_where_the_window_fits(data_range):
    from torchmetrics.functional.image import structural_similarity_index_measure as reference

    x, y = (data_range * image for image in pair(6, 3, 14, 19))

    _, full = reference(x, y, data_range=data_range, reduction="none", return_full_image=True)

    found = ssim(x.unflatten(0, (2, 3)), y.unflatten(0, (2, 3)), data_range=data_range)
    torch.testing.assert_close(found, full[..., 5:-5, 5:-5].mean((1, 2, 3)).view(2, 3))


def test_flat_images_differ_by_luminance_alone():
    x = torch.ones(1, 11, 11, dtype=torch.float64)

    assert ssim(0.2 * x, 0.6 * x).item() == pytest.approx((2 * 0.2 * 0.6 + 1e-4) / (0.2**2 + 0.6**2 + 1e-4))
    assert ssim(x, x).item() == pytest.approx(1)


def test_autocast_costs_no_precision(device):
    x, y = pair(2, 1, 16, 16, dtype=torch.float32)

    with torch.autocast(device.type, torch.bfloat16):
        found = ssim(x, y)

    torch.testing.assert_close(found, ssim(x.double(), y.double()).float())


def test_small_or_unequal_images_are_refused():
    with pytest.raises(ValueError, match="at least 11 x 11"):
        ssim(*pair(1, 10, 20))
    with pytest.raises(ValueError, match="must be equal"):
        ssim(torch.rand(1, 11, 11), torch.rand(3, 11, 11))
