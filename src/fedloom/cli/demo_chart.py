"""The demo's picture: learning curves beside a sheet of samples."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedloom.cli.demo_study import Result
from fedloom.data.examples import Array, Examples
from fedloom.generative import ConditionalGAN

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#000000", "#E69F00", "#0072B2", "#CC79A7")
_REAL_ROWS, _MADE_ROWS = 2, 6


def draw(results: Sequence[Result], pool: Examples, gan: ConditionalGAN) -> Figure:
    figure = Figure((12, 5.4), layout="constrained")
    axes = figure.subplot_mosaic("CR;CM", width_ratios=(1.25, 1), height_ratios=(_REAL_ROWS, _MADE_ROWS))
    _curves(axes["C"], results)
    real = [pool["x"][pool["y"] == label][:_REAL_ROWS] for label in gan.labels]
    made = np.split(gan.sample(np.repeat(gan.labels, _MADE_ROWS)), len(gan.labels))
    _sheet(axes["R"], real, "Real images from the public pool, one class a column")
    _sheet(axes["M"], made, "The GAN's images, not picked over")
    return figure


def _curves(axes: Axes, results: Sequence[Result]) -> None:
    for result, colour in zip(results, _COLOURS, strict=True):
        label = f"{result.name}: {result.accuracy:.2%}"
        axes.plot(list(result.curve), list(result.curve.values()), ".-", color=colour, label=label)
    axes.set(
        title="Does augmenting clients help? (one seed, equal steps)",
        xlabel="Round",
        ylabel="Held-out accuracy",
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(title="After the last round", loc="lower right", frameon=False)


def _sheet(axes: Axes, columns: Sequence[Array], title: str) -> None:
    axes.imshow(
        np.hstack([np.vstack(list(images[..., 0])) for images in columns]), cmap="gray", vmin=0, vmax=1
    )
    axes.set_title(title)
    axes.set_axis_off()
