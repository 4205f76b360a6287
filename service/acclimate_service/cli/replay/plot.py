"""Draws a replay over time: accuracy, or the share of changed answers where there are no labels."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from acclimate_service.cli.replay.plan import Item
from acclimate_service.cli.replay.target import Answer

_COLOURS = {"source": "#8a8f98", "adapted": "#1565c0", "changed": "#1565c0"}


def draw_replay(items: Sequence[Item], answers: Mapping[int, Answer], path: Path) -> None:
    labelled = any(items[at].class_index is not None for at in answers)
    window = int(np.clip(len(answers) // 10, 5, 500))
    figure = Figure(figsize=(9, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for domain, group in groupby(sorted(answers), key=lambda at: items[at].domain):
        positions = list(group)
        axes.axvline(positions[0], color="#cfd3d8", linewidth=1)
        axes.annotate(
            domain, (positions[0], 101), (4, 0), textcoords="offset points", parse_math=False
        )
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
    figure.savefig(path)
