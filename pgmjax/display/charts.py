"""Charts: posteriors over time, what a model is sensitive to, and how a fit went."""

from collections.abc import Iterator, Mapping
from itertools import islice
from textwrap import wrap
from typing import Any, NamedTuple

import numpy as np

from pgmjax.analysis.sensitivity import SensitivityFunction
from pgmjax.core.arrays import Array, is_traced
from pgmjax.core.errors import EvidenceError, TooLarge
from pgmjax.core.names import Name
from pgmjax.display.graphs import top_states
from pgmjax.display.networks import chosen
from pgmjax.display.picture import AMBER, BLUE, GREY, PALE, Chart, number, panels, row_shape, some, text
from pgmjax.factors.cpd import shown_moments
from pgmjax.factors.tables.factor import Factor
from pgmjax.learning.settings import Fit
from pgmjax.models.temporal.sequences import Beliefs

MOST_PANELS, MOST_POINTS = 12, 2000

_COLOURS = BLUE, "#f2b04e", "#2f9e8f", "#c2558b", "#8b6fd6", "#8fb84a", "#8a6a4f", GREY

_MOST_BARS = 15
# The characters in a line of a label.
_LINE = 80

_COLUMNS = ["variable", "state", "parents", "value", "derivative"]


class _Series(NamedTuple):
    """`values` is (steps, states) if there are `labels`. Otherwise it is the mean, and there is a `std`."""

    title: str
    values: Array
    labels: Any = None
    std: Array = None


def of_series(posteriors: Mapping[Name, Any], variables: Any = None) -> Chart:
    """A panel for each variable, or for each entry of a vector."""
    each = (panel for name in chosen(posteriors, variables) for panel in _panels(name, posteriors[name]))
    found = list(islice(each, MOST_PANELS + 1))
    if len(found) > MOST_PANELS:
        raise TooLarge(
            f"the picture would have more than {MOST_PANELS} series. Choose some with variables=, "
            "or draw part of a vector, as in result['state'].marginal([...])."
        )
    if not found or not len(found[0].values):
        raise EvidenceError("there is nothing to draw: the series have no variables or no steps")
    with panels(len(found), 1.5 if len(found) > 1 else 2.4) as (chart, rows):
        for axes, panel in zip(rows, found):
            (_draw_bands if panel.labels is None else _draw_stack)(axes, panel)
            axes.set_title(panel.title)
        rows[-1].set(
            xlabel="step" if isinstance(posteriors, Beliefs) else "row",
            xlim=(-0.5, len(found[0].values) - 0.5),
        )
        rows[-1].locator_params(axis="x", integer=True, min_n_ticks=1)
        if how := getattr(posteriors, "approximate", None):
            rows[-1].set_xlabel(f"step (approximate, by {how})")
    return chart


def _panels(name: Name, posterior: Any) -> Iterator[_Series]:
    if is_traced(posterior):
        raise EvidenceError("the posteriors are traced, so they have no numbers to draw")
    if len(row_shape(posterior)) != 1:
        raise EvidenceError(f"a picture shows one sequence, but {name} has the axes {row_shape(posterior)}")
    if isinstance(posterior, Factor):
        yield _Series(text(name), np.asarray(posterior.values), posterior.states.labels[0])
        return
    mean, var = map(np.asarray, shown_moments(posterior))
    for at, entry in enumerate(posterior.scope):
        yield _Series(text(entry), mean[:, at], std=np.broadcast_to(var**0.5, mean.shape)[:, at])


def _bins(steps: int) -> tuple[Array, Array]:
    """Where each run of steps starts, and its length. A long series has more steps than a picture has pixels."""
    starts = np.arange(0, steps, -(-steps // MOST_POINTS))
    return starts, np.diff(starts, append=steps)


def _draw_bands(axes: Any, panel: _Series) -> None:
    """The mean within one and two standard deviations. Where there is no spread, it was observed."""
    mean, std = panel.values, panel.std
    starts, lengths = _bins(len(mean))
    middles, seen = starts + (lengths - 1) / 2, std == 0
    if seen.any():
        # The least and the greatest of each run, so that no outlier is lost.
        for extreme in (np.fmin, np.fmax)[: 1 + (lengths[0] > 1)]:
            points = extreme.reduceat(np.where(seen, mean, np.nan), starts)
            (dots,) = axes.plot(middles, points, ".", color=AMBER, markersize=4, zorder=3)
    if seen.all():
        _legend(axes, [dots], ["observed"])
        return
    bands = []
    for width, alpha in (1, 0.3), (2, 0.15):
        low, high = np.fmin.reduceat(mean - width * std, starts), np.fmax.reduceat(mean + width * std, starts)
        # One step alone would give a band with no width.
        across = middles if len(mean) > 1 else [-0.25, 0.25]
        bands.append(axes.fill_between(across, low, high, color=BLUE, alpha=alpha, linewidth=0))
    marker = "o" * (len(mean) == 1)
    (line,) = axes.plot(
        middles, np.add.reduceat(mean, starts) / lengths, color=BLUE, linewidth=1.3, marker=marker
    )
    _legend(axes, [line, *bands, *([dots] if seen.any() else [])], ["mean", "± 1 sd", "± 2 sd", "observed"])


def _draw_stack(axes: Any, panel: _Series) -> None:
    """Each state's probability."""
    starts, lengths = _bins(len(panel.values))
    labels, shares = top_states(panel.labels, np.add.reduceat(panel.values, starts) / lengths[:, None])
    edges = np.append(starts, len(panel.values)) - 0.5
    layers = axes.stackplot(
        edges, np.vstack([shares, shares[-1:]]).T, step="post", colors=_COLOURS, linewidth=0
    )
    axes.set(ylim=(0, 1), yticks=[0, 0.5, 1], ylabel="probability", facecolor=PALE)
    _legend(axes, layers[::-1], labels[::-1])


def _legend(axes: Any, handles: list[Any], labels: Any) -> None:
    # The space keeps matplotlib from dropping a label that starts with an underscore.
    names = [f" {text(label)}" for label in labels[: len(handles)]]
    axes.legend(handles, names, loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8, labelspacing=0.25)


# --- Sensitivity, and the history of a fit.


def of_sensitivity(table: Any) -> Chart:
    """A tornado of the parameters whose derivatives are greatest in size."""
    if not set(_COLUMNS) <= set(table.columns):
        raise EvidenceError(f"the only DataFrame that can be drawn is sensitivity's, with {some(_COLUMNS)}")
    if table.index.nlevels > 1:
        raise EvidenceError("a tornado shows one case: draw table.loc[case]")
    rows: list[dict[str, Any]] = []
    derivatives = table["derivative"].to_numpy(float)
    ranked = np.argsort(-abs(derivatives), kind="stable")[: 2 * _MOST_BARS]
    for row in table.iloc[ranked[abs(derivatives[ranked]) > 0]].to_dict("records"):
        if len(rows) < _MOST_BARS and not any(_are_complements(row, other) for other in rows):
            rows.append(row)
    slopes, labels = [row["derivative"] for row in rows], [wrap(_parameter(row), _LINE) for row in rows]
    width = 5 + 0.062 * max([len(line) for lines in labels for line in lines], default=0)
    pitch = 0.12 + 0.14 * max(map(len, labels), default=0)
    with panels(1, pitch * len(rows) + 0.6, width) as (chart, (axes,)):
        bars = axes.barh(range(len(rows)), slopes, 0.7, color=[BLUE if s > 0 else AMBER for s in slopes])
        axes.bar_label(bars, [f"{slope:+.3g}" for slope in slopes], padding=3, fontsize=8)
        reach = 1.3 * max(map(abs, slopes), default=1)
        axes.set(
            xlim=(-reach, reach), ylim=(max(len(rows), 1) - 0.4, -0.6), xlabel="derivative of the answer"
        )
        axes.set_title("Which parameters matter" if rows else "No parameter moves the answer")
        axes.set_yticks(range(len(rows)), ["\n".join(lines) for lines in labels])
        axes.tick_params(axis="y", length=0)
        axes.spines.left.set_visible(False)
        axes.axvline(0, color=GREY, linewidth=0.8)
    return chart


def _are_complements(row: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two entries are one parameter, p and 1 - p."""
    return bool(
        all(row[key] == other[key] for key in ("variable", "parents"))
        and row["parents"] is not None
        and np.isclose(row["value"] + other["value"], 1, rtol=0, atol=1e-12)
        and np.isclose(row["derivative"], -other["derivative"], atol=0)
    )


def _parameter(row: dict[str, Any]) -> str:
    if isinstance(row.get("parameter"), str):
        return f"{text(row['variable'])}: {text(row['parameter'])} = {number(row['value'])}"
    context = some([f"{name}={label}" for name, label in (row["parents"] or {}).items()], 8)
    entry = f"{text(row['variable'])}={text(row['state'])}" + f" | {context}" * bool(context)
    return f"P({entry}) = {number(row['value'])}"


def of_function(function: SensitivityFunction) -> Chart:
    """The answer as one parameter goes from 0 to 1, with a dot where it is now."""
    if is_traced(function) or np.ndim(function.coefficients[0]):
        raise EvidenceError("only the function of one case, and not traced, can be drawn")
    settings = np.linspace(0, 1, 401)
    with panels(1, 2.8, 5) as (chart, (axes,)):
        axes.plot(settings, function(settings), color=BLUE)
        axes.plot(function.value, function(function.value), "o", color=AMBER, clip_on=False)
        axes.set(xlim=(0, 1), ylim=(-0.02, 1.02), xlabel="parameter", ylabel="P(target | given)")
    return chart


def of_fit(fit: Fit[Any]) -> Chart:
    """The log-likelihood before each update."""
    with panels(1, 2.8, 5) as (chart, (axes,)):
        axes.plot(np.asarray(fit.history), ".-" if len(fit.history) < 50 else "-", color=BLUE)
        axes.set(
            xlabel="update", ylabel="log-likelihood", title="Converged" if fit.converged else "Not converged"
        )
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    return chart
