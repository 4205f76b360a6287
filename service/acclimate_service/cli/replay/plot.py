"""Draws a replay over time: accuracy, or the share of changed answers where there are no labels."""

from itertools import groupby

import numpy as np
from matplotlib.figure import Figure

from acclimate_service.cli.replay.details import Calibration, Comparison
from acclimate_service.cli.replay.load import Answered

_COLOURS = {"source": "#8a8f98", "adapted": "#1565c0", "changed": "#1565c0"}


def draw_replay(answered: Answered) -> Figure:
    items, answers = zip(*answered, strict=True)
    labelled = any(item.class_index is not None for item in items)
    window = int(np.clip(len(answers) // 10, 5, 500))
    figure = Figure(figsize=(9, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for domain, group in groupby(range(len(items)), key=lambda at: items[at].domain):
        positions = list(group)
        axes.axvline(positions[0], color="#cfd3d8", linewidth=1)
        axes.annotate(
            domain, (positions[0], 101), (4, 0), textcoords="offset points", parse_math=False
        )
        positions = [at for at in positions if not items[at].is_unknown] or positions
        source, adapted = np.array(
            [(answers[at].source, answers[at].adapted) for at in positions]
        ).T
        truth = np.array([items[at].class_index for at in positions])
        if not labelled:
            curves = {"changed": source != adapted}
        elif truth[0] is not None:
            curves = {"source": source == truth, "adapted": adapted == truth}
        else:
            continue
        # Smoothed within a domain only, so that a change of domain shows as a step.
        kernel = np.ones(min(window, len(positions)))
        counts = np.convolve(np.ones(len(positions)), kernel, "same")
        for name, hits in curves.items():
            smooth = 100 * np.convolve(hits, kernel, "same") / counts
            axes.plot(positions, smooth, color=_COLOURS[name], label=name)
    measure = "accuracy" if labelled else "changed answers"
    axes.set(xlabel="images sent", ylabel=f"{measure} (%, mean of {window})", ylim=(0, 107))
    axes.spines[["top", "right"]].set_visible(False)
    handles, names = axes.get_legend_handles_labels()
    legend = dict(zip(names, handles, strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside upper right", ncols=2, frameon=False)
    return figure


def draw_calibration(calibration: Comparison[Calibration]) -> Figure:
    figure = Figure(figsize=(4, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.plot((0, 100), (0, 100), color="#cfd3d8", linewidth=1)
    for name, each in vars(calibration).items():
        axes.plot(*zip(*each.curve, strict=True), marker=".", color=_COLOURS[name], label=name)
    axes.set(xlabel="confidence (%)", ylabel="accuracy (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure
