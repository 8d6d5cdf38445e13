"""A notebook's own plots read on a light page and on a dark one."""

import io

import numpy as np
from PIL import Image

from etvk_lab import lessons
from scripts.run_notebooks import NOTEBOOKS


def test_a_plot_has_no_background_and_no_black_text():
    figure, (ax,) = lessons.subplots(1)
    figure.colorbar(ax.scatter([0, 1], [0, 1], c=[0, 1], cmap="cool", label="dots"), label="bar")
    ax.set(title="Title", xlabel="x")
    ax.legend(frameon=False)
    data, metadata = figure._repr_mimebundle_()
    pixels = np.array(Image.open(io.BytesIO(data["image/png"])).convert("RGBA"))
    assert (pixels[..., 3] == 0).mean() > 0.8 and "needs_background" not in metadata
    assert pixels[pixels[..., 3] > 200][:, :3].max(1).min() > 60


def test_no_notebook_draws_with_pyplot():
    for path in NOTEBOOKS:
        text = path.read_text(encoding="utf-8")
        assert "pyplot" not in text and "<Figure size" not in text
