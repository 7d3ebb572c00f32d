"""One picture of a run: the loss curve, and the test images that the model gets most wrong."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_data import Images
from uop_ir import UopError

ROWS, COLUMNS = 3, 5
_FORMATS = (".png", ".svg", ".pdf")


def check_can_plot(path: Path) -> None:
    """Fail now, and not after the training."""
    if path.suffix.lower() not in _FORMATS:
        raise UopError(f"--plot {path}: the name must end in {' or '.join(_FORMATS)}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UopError(
            "--plot needs matplotlib (the `plot` extra): pip install matplotlib"
        ) from None


def plot(
    path: Path, title: str, losses: Sequence[float], test: Images, logits: NDArray[np.float32]
) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    left, right = figure.subfigures(1, 2, squeeze=False)[0]
    left.suptitle(title)
    _draw_losses(left.subplots(), np.array(losses))
    right.suptitle("worst mistakes")
    cells = right.subplots(ROWS, COLUMNS).ravel()
    for cell in cells:
        cell.axis("off")
    for cell, i in zip(cells, _worst_first(logits, test.labels), strict=False):
        pixels = test.floats(slice(i, i + 1))[0]
        pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
        cell.imshow(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels[0], cmap="gray_r")
        cell.set_title(f"{test.labels[i]}, taken for {logits[i].argmax()}", fontsize=9)
    figure.savefig(path, dpi=120)


def _draw_losses(axes: Any, losses: NDArray[np.float64]) -> None:
    steps = np.arange(len(losses))
    axes.plot(steps, losses, color="tab:blue", alpha=0.35, linewidth=0.8, label="each batch")
    if (width := len(losses) // 25) > 1:
        mean = np.convolve(losses, np.full(width, 1 / width), "valid")
        axes.plot(steps[width // 2 :][: len(mean)], mean, label=f"mean of {width}")
    axes.set(
        xlabel="step", ylabel="cross-entropy", yscale="log" if (losses > 0).any() else "linear"
    )
    axes.legend(frameon=False)


def _worst_first(logits: NDArray[np.float32], labels: NDArray[np.int32]) -> NDArray[np.intp]:
    """The wrong answers, by how far the guess beat the right class."""
    (wrong,) = np.nonzero(logits.argmax(1) != labels)
    return wrong[np.argsort(logits[wrong, labels[wrong]] - logits[wrong].max(1), kind="stable")]
