"""Figures that need no display and leave pyplot's state alone."""

import io
from typing import Any

from rlloss._extras import require


def new_figure(width: float = 6.0, height: float = 3.6) -> Any:
    figure = require("matplotlib.figure", "plot").Figure(figsize=(width, height), dpi=90, layout="constrained")

    def as_png() -> bytes:
        figure.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()

    figure._repr_png_ = as_png  # A notebook shows it even before pyplot has been used.
    return figure
