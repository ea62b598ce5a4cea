import pytest
import torch
from tensordict import TensorDict

from rlloss.plots import plot_dream

GROUPS = ("real", "reconstructed", "imagined")


def prediction(*shape):
    """Five steps, the last masked. Every number is (step + group / 10) / 10."""
    steps = torch.arange(5)
    values = steps.reshape(5, *[1] * len(shape)).expand(5, *shape)
    groups = {name: {"x": (values + group / 10) / 10} for group, name in enumerate(GROUPS)}
    return TensorDict(mask=steps < 4, sees=steps < 2, batch_size=[5], **groups)


@pytest.mark.parametrize("shape", [(3, 4, 4), (2, 4, 4), (4, 4)], ids=["rgb", "stacked", "gray"])
def test_frames_are_drawn_in_three_rows(shape):
    figure = plot_dream(prediction(*shape).expand(2, 5), limit=2)
    shown = [float(axes.images[0].get_array().mean()) for axes in figure.axes]
    assert shown == pytest.approx([0.0, 0.3, 0.01, 0.31, 0.02, 0.32])
    assert [axes.get_title() for axes in figure.axes[:2]] == ["step 0, seen", "step 3"]


def test_vectors_are_drawn_as_curves_with_the_end_of_the_context():
    *curves, marker = plot_dream(prediction(3)).axes[2].lines
    assert [line.get_label() for line in curves] == list(GROUPS)
    assert curves[2].get_ydata() == pytest.approx([0.02, 0.12, 0.22, 0.32])
    assert marker.get_xdata()[0] == 1


def test_an_unknown_key_is_named():
    with pytest.raises(KeyError, match="pixels"):
        plot_dream(prediction(3), key="pixels")
