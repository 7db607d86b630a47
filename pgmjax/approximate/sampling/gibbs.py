"""Gibbs sampling: its settings, its draws with labels, whether they mix, and fitting by them."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.approximate.best_states import searched
from pgmjax.approximate.factor_graph import FactorGraph, FactorGroup, factor_graph, levelled, posed, tally
from pgmjax.approximate.masks import past_masks
from pgmjax.approximate.messages import SweepSettings, settle
from pgmjax.approximate.propagation import block_counts
from pgmjax.approximate.sampling.chains import Chains, Run, lane_keys, sampled, started
from pgmjax.approximate.sampling.colouring import flat_tables, layout_of
from pgmjax.contraction.recurrence import any_in_batch
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.runner.tracing import concretely, for_host
from pgmjax.contraction.semiring import nan_marker_of, with_nan_marker
from pgmjax.contraction.tables import Segments
from pgmjax.core.aliases import Given, Likelihood, Seed
from pgmjax.core.arrays import (
    Array,
    constant,
    finite,
    is_traced,
    namespace,
    nan_unless,
    stream,
    traced_dtype,
    within_runs,
)
from pgmjax.core.boundary import guarded, shown
from pgmjax.core.caching import Cache
from pgmjax.core.cases import Cases
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import Error, ModelError, counted, is_whole
from pgmjax.core.labels import GAP
from pgmjax.core.meshes import for_any_mesh
from pgmjax.core.options import Options
from pgmjax.inference.evidence import Evidence
from pgmjax.inference.impossible import report_impossible
from pgmjax.inference.product import Product
from pgmjax.inference.results import Marginals
from pgmjax.learning.objectives import Approximation, Counter
from pgmjax.learning.settings import Settings
from pgmjax.models.model import Model

if TYPE_CHECKING:
    import pandas as pd

_DRAWS, _CHAINS, _BURN_IN = 1000, 8, 500
# Chains have mixed if no variable's R-hat is above this.
_MIXED = 1.05
# A compact CPD of up to so many entries is sampled as a table. Its auxiliary variables would slow the chains.
_TABULATED = 2**14
# The multiply-adds that a search for a possible state takes: at first, and if that finds none.
_SEARCHES = 2**25, 2**30


@shown
class Draws(NamedTuple):
    """What `gibbs` gives. For many cases, each field has a leading axis of rows.

    Attributes:
        cases: The draws, in which the chains take turns: `cases.codes.reshape(draws, chains, -1)` tells them apart.
        marginals: The mean, over every sweep after the burn-in, of the distribution that each variable was drawn from.
        r_hat: Each variable's split R-hat, which is near 1 if the chains agree.
        converged: Whether there are several chains, and no `r_hat` is above 1.05.
    """

    cases: Cases
    marginals: Marginals
    r_hat: Array
    converged: Array

    def to_pandas(self) -> "pd.Series | pd.DataFrame":
        """The marginals as a table. The draws themselves are in `cases.to_pandas()`.

        Returns:
            A Series by (variable, state). For many cases, a DataFrame with a row for each.
        """
        return self.marginals.to_pandas()

    def __repr__(self) -> str:
        return f"<Draws of {counted(len(self.marginals), 'variable')}, converged {self.converged}>"


@documented
@guarded
@for_any_mesh
def gibbs(
    model: Model,
    given: Given | None = None,
    *,
    draws: int = _DRAWS,
    chains: int = _CHAINS,
    burn_in: int = _BURN_IN,
    thin: int = 1,
    seed: Seed = 0,
    start: Given | None = None,
    likelihood: Likelihood | None = None,
    log_likelihood: Likelihood | None = None,
) -> Draws:
    """Draw from a model by Gibbs sampling, which updates all the variables of one colour of its graph at once.

    It suits mild couplings without zeros, however wide the model is. It works under `jit` and `vmap`, but the draws
    have no derivative.

    Args:
        model: Any discrete network.
        draws: How many each chain gives.
        chains: How many run side by side for each case. One alone is never called `converged`.
        burn_in: The sweeps that are thrown away first.
        thin: The sweeps from one draw to the next. The marginals use them all.
        start: A DataFrame or `Cases` with a row for each chain. By default the chains start far apart.

    Returns:
        `Draws`, with the `cases`, the `marginals` that they estimate, and whether the chains `converged`.

    Example:
        >>> found = pj.approximate.gibbs(pj.IsingGrid([[0.5, 0.0]], 0.3), draws=200)
        >>> found.converged, found.cases, found.marginals[1].values.round(1)
        (True, <Cases: 1,600 of 0, 1>, array([0.4, 0.6]))
    """
    _check_counts(draws=draws, chains=chains, burn_in=burn_in, thin=thin)
    if not 2 <= int(draws) * int(thin) < 2**31 - int(burn_in):
        raise Error(f"draws times thin must be from 2 to 2^31 less burn_in, not {int(draws) * int(thin):,}")
    product, evidence = posed("gibbs", model, given, likelihood, log_likelihood)
    graph = factor_graph(product, evidence, tabulated=_TABULATED)
    domain = product.domain
    shape = evidence.shape
    rows, variables = evidence.rows, len(domain)
    advice = "Keep fewer draws with a greater thin=, or run fewer chains or rows at a time."
    check_result_fits(rows * chains * (draws * variables + 4 * len(graph.field)), "the draws", advice)
    first = None if start is None else _first_states(model._evidence(start), graph, shape, chains)
    keys = lane_keys(seed, rows * int(chains))
    how = evidence.hard, int(chains), int(draws), int(burn_in), int(thin)
    lost, (codes, marginals, r_hat, possible) = past_masks(_drawn, graph, keys, first, how=how)
    possible, xp = possible & (lost == 0), namespace(marginals)
    if xp is np and not possible.all():
        report_impossible(possible, evidence, domain, raises=True)
    marginals = nan_unless(possible[None], marginals[: sum(domain.sizes)]).T
    r_hat = nan_unless(possible[None], r_hat[:variables]).T.reshape(*shape, variables)
    # Draws have no derivative, and a 0 would pass for one.
    numbers = [
        finite(each) for each in (graph.field, *[group.logs for group in graph.groups]) if is_traced(each)
    ]
    marginals = with_nan_marker(marginals, nan_marker_of([each - constant(each) for each in numbers]))
    codes = codes[:, :variables].reshape(draws, variables, rows, chains)
    codes = xp.where(possible[None, None, :, None], codes, GAP).transpose(1, 2, 0, 3)
    # NumPy's cases lie column by column.
    codes = codes.astype(np.int32, order="C") if xp is np else codes.astype(np.int32)
    codes = xp.moveaxis(codes.reshape(variables, *shape, draws * chains), 0, -1)
    cases = Cases.of(domain, codes, (xp is not np or bool(possible.all()),) * variables, evidence.index)
    converged = (r_hat <= _MIXED).all(-1) & possible.reshape(shape) & (chains > 1)
    marginals = Marginals.of_flat(domain, marginals.reshape(*shape, sum(domain.sizes)), evidence.index)
    return Draws(cases, marginals, r_hat, converged if shape or xp is not np else bool(converged))


def _drawn(graph: FactorGraph, keys: Array, first: Array, how: Any) -> tuple[Array, tuple[Array, ...]]:
    """The entries that were crossed; and the draws, marginals and R-hat, and which rows are possible."""
    fixed, chains, *counts = how
    sampler = _Sampler(graph, fixed, chains, keys, first)
    run, xp = sampler.run(*counts), sampler.xp
    # A mask that is forced is still crossed by the last chain's last draw.
    last, rows = run.draws[-1][:, chains - 1 :: chains].astype(np.int32), np.arange(len(graph.constant))[None]
    depths = [xp.asarray(graph.field)[graph.states.starts[:, None] + last, rows]]
    for scopes, shape, logs, *_ in graph.groups:
        own = np.arange(len(scopes))[:, None] % logs.shape[1]
        depths.append(xp.asarray(logs)[_entries(scopes, shape, last), own, rows % logs.shape[2]])
    every = xp.where(sampler.possible[None], xp.concatenate(depths, dtype=run.halves.dtype), -np.inf)
    return every, (run.draws, *sampler.summary(run), sampler.possible)


def _entries(scopes: Array, shape: tuple[int, ...], codes: Array) -> Array:
    """(..., factors, lanes): which entry of each table some (..., variables, lanes) codes pick."""
    entries: Array = 0
    for variables, size in zip(scopes.T, shape):
        entries = entries * size + codes[..., variables, :].astype(int)
    return entries


def _check_counts(**counts: Any) -> None:
    for name, number in counts.items():
        least = int(name != "burn_in")
        if not is_whole(number, least):
            raise Error(f"{name} must be a whole number from {least}, not {number!r}")


def _first_states(start: Evidence, graph: FactorGraph, shape: tuple[int, ...], chains: int) -> Array:
    """(variables, lanes), with a gap wherever the start says nothing."""
    if start.shape not in ((), (chains,), (*shape, chains)) or start.soft:
        raise Error(
            f"start must have a row of states for each of the {chains} chains, but has shape {start.shape}"
        )
    xp, lines = namespace(start.codes), np.full(len(graph.states.lengths), -1)
    lines[list(start.hard + start.gappy)] = np.arange(len(start.codes))
    codes = xp.concatenate([start.codes, np.full((1, start.rows), GAP, np.int32)])[lines]
    return xp.tile(codes, (1, graph.field.shape[1] * chains // max(start.rows, 1)))


@final
class _Sampler:
    """So many chains for each row of a graph, started in possible states. `possible` flags the rows that have any."""

    def __init__(
        self, graph: FactorGraph, fixed: tuple[int, ...], chains: int, keys: Array, first: Array = None
    ) -> None:
        rows, states = graph.field.shape[1], graph.states
        dtype = traced_dtype(graph.field, keys, first)
        groups = [group._replace(logs=constant(group.logs)) for group in graph.groups]
        graph = FactorGraph(states, constant(graph.field), constant(graph.constant), groups)
        tables, layout, self.count = flat_tables(graph), layout_of(graph, fixed), chains
        may_have_zeros = is_traced(tables) or bool(tables.min() == -np.inf)
        self.has_zeros = tables.min() == -np.inf
        self.graph, self.possible = _pruned(graph) if may_have_zeros else (graph, graph.constant > -np.inf)
        self.xp = xp = np if dtype is None else jnp
        field = xp.asarray(self.graph.field, dtype)
        # A fixed variable takes the one state that the field allows.
        codes = within_runs(states.lengths).astype(np.int32)
        allowed = xp.where(field > -np.inf, codes[:, None], GAP)
        only = xp.where(states.sum((allowed >= 0).astype(np.int32)) <= 1, states.max(allowed).clip(0), GAP)
        only = only.repeat(chains, 1)
        state = (only if first is None else xp.where(only == GAP, first, only))[layout.variables]
        self.chains = Chains(
            layout,
            xp.asarray(tables, dtype),
            field if rows == 1 else field.repeat(chains, 1),
            np.arange(rows, dtype=np.int32).repeat(chains),
            xp.asarray(keys),
            state.astype(np.int8 if states.lengths.max(initial=0) < 128 else np.int32),
        )
        state, stuck = started(self.chains, chains, may_have_zeros)
        stuck = stuck.reshape(rows, chains) & self.possible[:, None]
        if xp is np and stuck.any():
            state, failed = _searched(self.graph, layout.slots, state, stuck, int(keys[0, 0]))
            self.possible = self.possible & ~failed
        elif xp is not np and may_have_zeros:
            masks = [logs > -np.inf for logs in (self.graph.field, *[group.logs for group in groups])]
            outline = states.lengths, [group.scopes for group in groups], layout.slots
            state, failed = _searched_on_host(for_host(), outline, masks, state, stuck, keys[0, 0])
            self.possible = self.possible & ~failed
        self.chains = self.chains._replace(state=state)

    def run(self, draws: int, burn_in: int, thin: int) -> Run:
        return sampled(self.chains, int(draws), int(burn_in), int(thin))

    def summary(self, run: Run) -> tuple[Array, Array]:
        """The (states, rows) marginals, and the (variables, rows) split R-hat of each variable's indicators."""
        xp, states, field = self.xp, self.graph.states, self.graph.field
        halves = run.halves.reshape(2, *field.shape, self.count)
        marginals = halves.mean((0, 3))
        between = states.sum(halves.var((0, 3), ddof=1))
        within = states.sum((halves * (1 - halves)).mean((0, 3)))
        with np.errstate(divide="ignore", invalid="ignore"):
            r_hat = xp.sqrt(1 + xp.where(between == 0, 0, between / within.clip(0)))
        # Zeros can wall off states where no chain started, and then the chains agree though they do not mix.
        walled_off = (marginals == 0) & (field > np.log(np.finfo(halves.dtype).eps)) & self.has_zeros
        return marginals, xp.where(states.max(walled_off.astype(np.int32)) > 0, np.inf, r_hat)


def _searched(
    graph: FactorGraph, slots: Array, state: Array, stuck: Array, seed: Any, raises: bool = True
) -> tuple[Array, Array]:
    """The state, with branch and bound's in the (rows, chains) that are `stuck`; and the rows for which it has none."""
    state, failed = np.array(state), np.zeros(len(stuck), bool)
    for row in np.flatnonzero(stuck.any(1)).tolist():
        own, generator = _zeros_of(graph.part([row])), np.random.default_rng(stream(seed, 1 + row))
        lanes = row * stuck.shape[1] + np.flatnonzero(stuck[row])
        for turn in range(min(len(lanes), _CHAINS)):
            leaning = own._replace(field=own.field + generator.random(own.field.shape))
            for work in _SEARCHES:
                with np.errstate(invalid="ignore", over="ignore"):
                    score, found, gap = searched(leaning, work)
                if score > -np.inf or not gap > 0:
                    break
            if score == -np.inf and gap > 0 and raises:
                raise ModelError(
                    f"gibbs found no possible state for the chains of row {row} to start in, and could not prove "
                    "that there is none. If you know some, give them as start=."
                )
            if score == -np.inf:
                failed[row] = True
                break
            state[slots[:, None], lanes[turn::_CHAINS]] = found[:-1, None]
    return state, failed


@partial(jax.jit, static_argnums=0)
def _searched_on_host(
    settings: Options, outline: Any, masks: Any, state: Array, stuck: Array, seed: Array
) -> Any:
    """The same under a trace, for a graph's lengths, scopes and slots, and `masks` of what its tables allow."""

    def search(outline: Any, masks: Any, state: Array, stuck: Array, seed: Array) -> Any:
        (lengths, scopes, slots), (field, *tables) = outline, [np.where(mask, 0, -np.inf) for mask in masks]
        groups = [
            FactorGroup(own, tuple(lengths[own[0]].tolist()), logs) for own, logs in zip(scopes, tables)
        ]
        graph = FactorGraph(Segments(lengths), field, np.zeros(len(stuck)), groups)
        return _searched(graph, slots, state, stuck, int(seed), False)

    def redo() -> Any:
        like = [each.astype(np.float32) for each in (state, stuck.any(1))]
        found, failed = concretely(search, like, settings, outline, masks, state, stuck, seed)
        # Both are NaN where there is no host.
        return jnp.where(found == found, found, state).astype(state.dtype), (failed != 0) & stuck.any(1)

    return jax.lax.cond(any_in_batch(stuck), redo, lambda: (state, stuck.any(1)))


def _zeros_of(graph: FactorGraph) -> FactorGraph:
    """The graph in which every possible state has a weight of 1."""

    def flattened(logs: Array) -> Array:
        return namespace(logs).where(logs > -np.inf, 0, -np.inf).astype(logs.dtype)

    groups = [group._replace(logs=flattened(group.logs)) for group in graph.groups]
    return FactorGraph(graph.states, flattened(graph.field), flattened(graph.constant), groups)


def _pruned(graph: FactorGraph) -> tuple[FactorGraph, Array]:
    """Without the states that arc consistency rules out; and whether it leaves each row any."""
    found = settle(_zeros_of(graph), SweepSettings(0.0, 200, 0.0), True)
    xp, states = namespace(graph.field), graph.states
    field = xp.where(found.beliefs > -np.inf, graph.field, -np.inf)
    return graph._replace(field=levelled(states, tally(field))[0]), found.possible


# --- Fitting by persistent chains.

# The chains that one fit keeps take about this many bytes at most.
_KEPT = 2**28


@final
@dataclass(frozen=True)
class Sampling(Approximation, name="gibbs"):
    """A `method=` for `fit` that takes expected counts from Gibbs chains, which persist from update to update.

    This is stochastic maximum likelihood, or persistent contrastive divergence. `method="gibbs"` has the defaults.

    Args:
        chains: How many there are. Rows that need their own share them out, with at least two each.
        sweeps: How far they move for each update.
        burn_in: The sweeps that a new chain takes first. An old one takes a share of them, which is all of them
            once the logarithm of a table's entry has moved by 1.
    """

    chains: int = 128
    sweeps: int = 4
    burn_in: int = 50

    def __post_init__(self) -> None:
        _check_counts(chains=self.chains, sweeps=self.sweeps, burn_in=self.burn_in)

    def _begin(self, settings: Settings) -> tuple[Counter, Settings]:
        counter = _PersistentCounts(self, settings.seed)
        return counter, replace(settings, chains_mix=counter.mixes)


@final
class _PersistentCounts:
    """A `Counter` whose chains go on from where they were when it was last asked about the same evidence."""

    def __init__(self, method: Sampling, seed: Any) -> None:
        self._method, self._seeds = method, (stream(seed, number) for number in count(1))
        self._states = Cache(_KEPT)
        self._last: tuple[FactorGraph, Evidence] | None = None

    def __call__(self, product: Product, evidence: Evidence, weights: Array) -> tuple[Array, list[Array]]:
        method, rows, graph = self._method, evidence.rows, factor_graph(product, evidence)
        chains, self._last = max(2, -(-method.chains // rows)), (graph, evidence)
        key = product.structure, evidence.hard, evidence.gappy, evidence.codes.tobytes()
        logs = finite(np.concatenate([flat_tables(graph), graph.field], axis=None))
        kept = self._states.get(
            key, lambda: [None, np.inf], len(product.domain) * rows * chains + 8 * len(logs)
        )
        # The same question may now be about other tables, such as another example's in a conditional field.
        burn_in = round(method.burn_in * min(1.0, abs(logs - kept[1]).max()))
        sampler = _Sampler(graph, evidence.hard, chains, lane_keys(next(self._seeds), rows * chains), kept[0])
        draws = sampler.run(method.sweeps, burn_in, 1).draws
        kept[:], shares = (draws[-1].copy(), logs), weights.repeat(chains) / (chains * len(draws))
        marginals = _tally(graph.states.starts[:, None] + draws, shares, len(graph.field))
        tables = []
        for scopes, shape, logs, *_ in graph.groups:
            places = _entries(scopes, shape, draws) * len(scopes) + np.arange(len(scopes))[:, None]
            tables.append(_tally(places, shares, len(logs) * len(scopes)))
        # Draws say nothing of ln Z, which the stochastic ascent does not read.
        log_totals, total = np.where(sampler.possible, 0, -np.inf), weights.sum() or 1
        return log_totals, block_counts(
            product.structure, graph, [t / total for t in tables], marginals / total, total
        )

    def mixes(self) -> bool:
        """Whether new chains that start apart agree on the last model that was seen."""
        if self._last is None:
            return False
        graph, evidence = self._last
        keys = lane_keys(next(self._seeds), min(evidence.rows, _CHAINS) * _CHAINS)
        sampler = _Sampler(graph.part(slice(_CHAINS)), evidence.hard, _CHAINS, keys)
        return bool((sampler.summary(sampler.run(1, _BURN_IN, _DRAWS))[1] <= _MIXED).all())


def _tally(places: Array, shares: Array, size: int) -> Array:
    """(size, 1): the total at each place, of the lanes' shares."""
    return np.bincount(places.ravel(), np.broadcast_to(shares, places.shape).ravel(), size)[:, None]
