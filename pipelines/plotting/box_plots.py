"""Box plots of the Dice score per region, for one or two models."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure


def draw_box_plots(dice_scores: Mapping[str, Mapping[str, Sequence[float]]]) -> Figure:
    """Plot `dice_scores`, keyed by model and region. Each case is also drawn as a dot, as samples are often small."""
    regions = list(next(iter(dice_scores.values())))
    figure = Figure((2 + 1.3 * len(regions), 4.5), layout="constrained")
    axes, width = figure.add_subplot(ylabel="Dice", ylim=(-0.03, 1.03)), 0.7 / len(dice_scores)
    for index, (model, groups) in enumerate(dice_scores.items()):
        positions, colour = np.arange(len(regions)) + (index - (len(dice_scores) - 1) / 2) * width, f"C{index}"
        scores, median_style = list(groups.values()), {"color": colour, "lw": 2}
        axes.boxplot(scores, positions=positions, widths=0.85 * width, showfliers=False, medianprops=median_style)
        jitters = (np.linspace(-0.2, 0.2, len(group)) * width for group in scores)
        x_values = np.concatenate([position + jitter for position, jitter in zip(positions, jitters, strict=True)])
        axes.scatter(x_values, np.concatenate(scores), 12, colour, alpha=0.6, label=model.replace("$", r"\$"))
    axes.set_xticks(range(len(regions)), regions)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure
