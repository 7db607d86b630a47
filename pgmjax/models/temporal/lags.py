"""Learning from a panel, where a parent may be several steps back.

A DBN reaches one step back. So an older value is handed on by carriers: ("past", x, k) is x, k steps before.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import networkx as nx
import numpy as np

from pgmjax.core.arrays import Array, is_pandas, within_runs
from pgmjax.core.encoding import encode
from pgmjax.core.errors import EvidenceError, ModelError, is_whole, kind_of
from pgmjax.core.labels import Domain, States
from pgmjax.core.names import Name, as_names
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.graph.graphs import checked_dag, new_graph
from pgmjax.learning.settings import as_dict
from pgmjax.models.blank import blank_cpds, states_in
from pgmjax.models.temporal.template import Previous, carrier, origin, previous
from pgmjax.models.temporal.timelines import Panel, TimeColumns, arranged

if TYPE_CHECKING:
    import pandas as pd

# The further state of a discrete carrier, until there has been a step that far back.
BEFORE = "before the start"
# A continuous carrier's noise, as a share of its variable's spread.
_NOISE = 1e-6


def with_lags(
    panel: Any, lags: int, unit: Name, time: Name, weights: Any, states: Any, continuous: Any
) -> tuple["pd.DataFrame", dict[Name, States], list[Name]]:
    """Each step that has `lags` before it, with those as further columns; and the kinds of all columns."""
    import pandas as pd

    if not is_whole(lags, 1):
        raise ModelError(f"lags must be a whole number of steps, from 1, for a panel, not {lags!r}")
    if not isinstance(weights, str | None):
        raise EvidenceError("with lags=, weights= must name a column")
    frame, times = _in_order(panel, (), unit, time)
    if not len(rows := np.flatnonzero(times >= lags)):
        raise EvidenceError(f"lags={lags} needs a sequence of more than {lags} steps")
    names = [name for name in frame.columns if weights is None or name != weights]
    labels = states_in(new_graph(names, ()), frame, states, continuous, "name it in continuous=")
    nodes = [*frame.columns, *[previous(name, lag) for lag in range(1, lags + 1) for name in names]]
    columns = {node: frame[name].array[rows - lag] for node, (name, lag) in zip(nodes, map(origin, nodes))}
    # Every lag has the same states. Those that nobody declared go in as categories, so an id is still found out.
    declared = {node: labels[origin(node)[0]] for node in nodes if origin(node)[0] in (states or ())}
    for name in labels:
        codes = _codes(frame, name, labels[name])
        for lag in range(lags + 1):
            columns[previous(name, lag) if lag else name] = _categorical(codes[rows - lag], labels[name])
    measured = [node for node in nodes if origin(node)[0] in names and origin(node)[0] not in labels]
    return pd.DataFrame(columns, frame.index[rows]), declared, measured


class Blank(NamedTuple):
    """The parts of a DBN that knows nothing yet, and the arguments of its `fit`."""

    initial: list[Any]
    step: list[Any]
    states: dict[Name, States]
    arguments: dict[str, Any]


def blank_slices(
    graph: nx.DiGraph, panel: Any, states: Any, continuous: Any, options: dict[str, Any]
) -> Blank:
    """For a graph on variables and their `previous` values. The `options` are those of `fit`."""
    parents, depths = checked_dag(graph).parents, dict[Name, int]()
    for node in graph:
        name, lag = origin(node)
        if lag and parents[node]:
            raise ModelError(f"{node} cannot be a child, since no arrow points back in time")
        depths[name] = max(depths.get(name, 0), lag)
    options, now = dict(options), new_graph(depths, (), directed=True)
    frame, times = _in_order(panel, depths, options.pop("unit", None), options.pop("time", None))
    now.add_edges_from(arc for arc in graph.edges if not isinstance(arc[0], Previous))
    labels = states_in(now, frame, states, continuous, "name it in continuous=")
    carried = {carrier(name, lag): (name, lag) for name, most in depths.items() for lag in range(1, most)}
    labels |= {own: (*labels[name], BEFORE) for own, (name, _) in carried.items() if name in labels}
    earlier = {
        node: labels[node.name] for node in graph if isinstance(node, Previous) and node.name in labels
    }
    step = [cpd for cpd in blank_cpds(nx.compose(now, graph), frame, labels | earlier) if cpd.child in depths]
    first = {cpd.child: cpd for cpd in blank_cpds(now, frame, labels)}
    initial = [first[cpd.child] for cpd in step if set(cpd.parents) != set(first[cpd.child].parents)]

    hidden, columns = list(as_names(options.pop("hidden", ()))), {}
    for own, (name, lag) in carried.items():
        opening, later = _carrying(name, lag, labels, first[name])
        initial.append(opening)
        step.append(later)
        if name in labels and name not in hidden:
            # As columns, they spare the fit from inferring them.
            codes = np.where(times < lag, len(labels[name]), np.roll(_codes(frame, name, labels[name]), lag))
            columns[own] = _categorical(codes, labels[own])
        else:
            hidden.append(own)
    frame = frame.copy()
    for own, column in columns.items():
        frame.insert(frame.shape[1], own, column)

    frozen, extra = (
        as_dict(options.pop(key, usual), depths) for key, usual in (("frozen", ()), ("pseudo_counts", 0))
    )
    frozen = dict(frozen) if isinstance(frozen, Mapping) else dict.fromkeys(as_names(frozen), True)
    frozen |= {own if own in labels else (own, 1): True for own in carried}
    extra = dict(extra) if isinstance(extra, Mapping) else {name: extra for name in depths if name in labels}
    # There may be few first steps, or only one, which alone would have no variance.
    extra = {
        (cpd.child, 0): 1 for cpd in initial if cpd.child not in labels and cpd.child not in extra
    } | extra
    options |= {"observations": frame, "hidden": hidden, "frozen": frozen, "pseudo_counts": extra}
    return Blank(initial, step, labels, options)


def _carrying(name: Name, lag: int, labels: dict[Name, States], blank: Any) -> tuple[Any, Any]:
    """A carrier's CPDs. A continuous value from before the start is hidden, and is regressed on the one after it."""
    own, source = carrier(name, lag), carrier(name, lag - 1)
    if name in labels:
        copies = np.eye(len(labels[own]))
        return TableCPD(own, [], copies[-1]), TableCPD(own, [Previous(source)], copies[: len(labels[source])])
    mean, std = np.mean(blank.intercept), np.mean(blank.std)
    opening = LinearGaussian(own, [source], intercept=mean, weights=[0.0], std=std)
    return opening, LinearGaussian(own, [Previous(source)], weights=[1.0], std=_NOISE * std)


def _in_order(panel: Any, variables: Any, unit: Name, time: Name) -> tuple["pd.DataFrame", Array]:
    """The rows by unit and in order of time, and the number of each within its sequence."""
    import pandas as pd

    if not is_pandas(panel, "DataFrame"):
        raise EvidenceError(
            f"a panel is one pandas DataFrame, not {kind_of(panel)}. pandas.concat(frames, keys=...) joins several."
        )
    steps, _, timeline = arranged(panel, {}, TimeColumns(unit, time, variables, False))
    assert timeline is not None
    frame, lengths = steps.steps if isinstance(steps, Panel) else steps, timeline.lengths
    times = within_runs(lengths)
    if timeline.units is None:
        return frame.reset_index(drop=True), times
    units = timeline.units.to_flat_index().repeat(lengths)
    return frame.set_axis(pd.MultiIndex.from_arrays([units, times], names=["unit", "time"])), times


def _codes(frame: "pd.DataFrame", name: Name, labels: States) -> Array:
    return encode(Domain([name], [labels]), frame[name].to_frame(name)).codes[:, 0]


def _categorical(codes: Array, labels: States) -> "pd.Categorical":
    import pandas as pd

    return pd.Categorical.from_codes(codes, pd.Index(labels, dtype=object, tupleize_cols=False))
