"""The way in: eliminate the cheap variables, search the core that is left, and contract the states that survive."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from math import inf
from typing import final

import numpy as np

from pgmjax.contraction.contract import beside_masks, contract, fitted_for_concrete, run_concrete
from pgmjax.contraction.network import Indices, Network, Ranked, Result, Task, map_states
from pgmjax.contraction.planner import find_order
from pgmjax.contraction.planning.plan import plan_for
from pgmjax.contraction.pruning.scores import Scores, eliminated
from pgmjax.contraction.pruning.search import BranchAndBound
from pgmjax.contraction.runner.hosts import agreed
from pgmjax.contraction.runner.memory import for_concrete, memory_limit
from pgmjax.contraction.runner.tiles import in_tiles
from pgmjax.contraction.tables import Segments, Tables
from pgmjax.core.arrays import Array, namespace, within_runs
from pgmjax.core.errors import TooLarge
from pgmjax.core.options import Options, current_options, options, using

# All work is counted in multiply-adds. Planning and starting the steps of one tensor take as long as this many.
_TENSOR_WORK = 50_000
# With this many tensors, of at most so many entries on average, one row is pruned sooner than it is planned.
_MANY_TENSORS, _SMALL_TABLES = 128, 64
# Otherwise a row is pruned if its plan is this costly: alone, and where it shares a plan or is compiled.
_COSTLY, _COSTLY_IN_A_BATCH = 2**22, 2**28
# The plan must also outlast this many readings of the tables, since the bounds take as many.
_READINGS = 256
# The first bounds get this much work.
_FIRST_WORK = 2**25
# Before a contraction is tried, the search may take this share of its cost, up to about a second.
_OF_COST, _BEFORE_CONTRACTING = 1 / 4, 2**29
# Where the contraction is refused, the search may take this share of the work limit.
_OF_LIMIT = 1 / 4
# Below this cost, the first order that is found will do, and the core's few tensors count for more than its width.
_CHEAP = 2**28
# Pruning holds about this many copies of the tables, and unless memory is limited, so many bytes of open nodes.
_COPIES, _ROOM = 8, 2**29


def maximise(network: Network, tables: Tables, task: Task, codes: Array) -> Result:
    """As `contract` for a "max" task, but by pruning first where the numbers are concrete and that may pay."""
    rows, concrete = codes.shape[1], namespace(*tables.parts, codes) is np
    if not rows or not concrete or not _may_pay(network, tables, task, rows, current_options()):
        return contract(network, tables, task, codes)
    with using(agreed(current_options())), np.errstate(invalid="ignore", over="ignore"):
        found = in_tiles(partial(_of_row, network, tables, task, codes), rows, 1)
        return beside_masks(found, network, tables, task, codes)


def _may_pay(network: Network, tables: Tables, task: Task, rows: int, settings: Options) -> bool:
    if settings.optimizer is not None:
        return False
    alone, count, entries = rows == 1 and settings.executor != "jax", len(network.scopes), len(tables.entries)
    if not (alone and task.k is None and count >= _MANY_TENSORS and entries <= _SMALL_TABLES * count):
        cost = plan_for(network, task, 0, None).order.cost
        if cost <= (_COSTLY if alone else _COSTLY_IN_A_BATCH) or cost <= _READINGS * entries / rows:
            return False
    summed = set(chain.from_iterable(network.scopes)).difference(task.indices, network.fixed)
    return all(network.sizes[index] == 1 for index in summed)


def _of_row(network: Network, tables: Tables, task: Task, codes: Array, row: slice) -> Result:
    def whole_cost() -> float:
        return plan_for(network, task, 0, None).order.cost

    scores, settings = Scores.of_row(network, tables, codes[:, row][:, 0]), current_options()
    pruning = Pruning(scores, task.k, settings.work_limit * _OF_LIMIT) if fits(scores) else None
    # The whole network's plan serves every case, where what pruning leaves needs a new one each time.
    if pruning is None or not (pruning.is_complete or whole_cost() > _COSTLY):
        return contract(network, tables, task, codes[:, row])
    try:
        score, states = pruning.exact(whole_cost, network.hint)
    except TooLarge as error:
        raise TooLarge(
            f"{error} Pruning did not prove a best state either, and a higher work limit lets it search for longer. "
            "pj.approximate.best_state gives the best that it finds, and how far from the best that may be."
        ) from None
    log_total = score + tables.log_scales[list(network.tables)].sum()
    states = map_states(lambda every: every[list(task.indices)], states)
    if isinstance(states, Ranked):
        states = states._replace(log_ratios=states.log_ratios.astype(settings.dtype))
    return Result(log_total.astype(settings.dtype), states)


def fits(scores: Scores) -> bool:
    """Whether the memory limit leaves room to prune."""
    needed = 8 * _COPIES * float(scores.sizes[scores.scopes].prod(1, float).sum())
    settings = current_options()
    return (settings.memory_limit is None and needed < 2**26) or needed <= memory_limit(
        for_concrete(settings)
    )


@final
class Pruning:
    """The search for one row's best joint state or its k best, which may take so much `work` in all."""

    def __init__(self, scores: Scores, k: int | None, work: float) -> None:
        self.scores, self.k, self.work, self.reduced = scores, k, work, eliminated(scores)
        self.core, room = self.reduced.core, current_options().memory_limit or _ROOM
        self.search = (
            BranchAndBound(self.core, k or 1, _FIRST_WORK, work, room) if len(self.core.scopes) else None
        )

    @property
    def bound(self) -> float:
        """No joint state that is wanted, and not found yet, scores more."""
        return -inf if self.search is None else self.search.bound

    @property
    def is_complete(self) -> bool:
        """Whether what has been found is proven best."""
        return self.bound == -inf

    def found(self) -> Result:
        """The best score so far and the states of all variables, as `contract` gives them for one row."""
        nothing = np.zeros(len(self.core.sizes), np.intp)
        states = [nothing] if self.search is None else self.search.found
        scores = np.array([self.core.score(state) for state in states] or [-inf])
        columns = np.stack(states or [nothing], 1)
        if self.k is None:
            return self._completed(Result(scores, columns))
        more = 0, self.k - len(scores)
        log_ratios = np.pad(np.fmax(scores - scores[0], -inf), more, constant_values=-inf)
        return self._completed(
            Result(scores[:1], Ranked(np.pad(columns, [(0, 0), more])[..., None], log_ratios[:, None]))
        )

    def exact(self, whole_cost: Callable[[], float], hint: Indices) -> Result:
        """The same, proven best. `whole_cost` gives that of a contraction with no state pruned."""
        cost = self.searched(min(self.work, _BEFORE_CONTRACTING), whole_cost)
        if self.is_complete:
            return self.found()
        try:
            return self.contracted(cost <= min(_CHEAP, whole_cost()), hint)
        except TooLarge:
            self.search_on()
            if self.is_complete:
                return self.found()
            if (left := self._cost()) < cost / 2:
                with suppress(TooLarge):
                    return self.contracted(left <= _CHEAP, hint)
            raise

    def searched(self, most: float, whole_cost: Callable[[], float] | None = None) -> float:
        """Search for up to so much work, or until a contraction would be quicker. The result is the core's cost."""
        while (search := self.search) is not None and not self.is_complete:
            cost = self._cost()
            least = cost if whole_cost is None else min(cost, whole_cost())
            enough = min(most, _OF_COST * (least + _TENSOR_WORK * len(self.core.scopes)))
            if search.work >= enough or search.is_full:
                return cost
            search.run(min(4 * max(search.work, _FIRST_WORK), enough))
        return 0.0

    def search_on(self) -> None:
        """Spend all the work that is left, for when no contraction can finish."""
        if self.search is not None:
            self.search.run(self.work)

    def search_above(self, score: float, most: float) -> None:
        """Search until a joint state scores more than this or the best is proven, for up to so much work."""
        while (search := self.search) is not None and not self.is_complete:
            enough = any(self.core.score(state) > score for state in search.found)
            if enough or search.work >= most or search.is_full:
                return
            search.run(min(2 * search.work + _FIRST_WORK / 8, most))

    def _cost(self) -> float:
        assert self.search is not None
        sizes = Segments(self.core.sizes).sum(self.search.alive.astype(np.intp))
        padded, filler = self.core._replace(sizes=sizes).tidied().scopes.tolist(), len(sizes) - 1
        scopes = [tuple([variable for variable in scope if variable != filler]) for scope in padded]
        return find_order(scopes, sizes.tolist(), runs=0).cost

    def contracted(self, of_core: bool, hint: Indices = ()) -> Result:
        """The exact answer from the states that survive: in the core, or in the whole, which may be narrower."""
        assert self.search is not None
        alive, sizes = self.search.alive, self.scores.sizes
        with options(dtype="float64"):
            if of_core:
                return self._completed(_contracted(self.core, alive, self.k, hint))
            # The best joint states extend the best of the core, so an eliminated variable keeps all its states.
            in_core, whole = self.core.sizes > 1, np.ones(sizes.sum(), bool)
            whole[in_core.repeat(sizes)] = alive[in_core.repeat(self.core.sizes)]
            return _contracted(self.scores, whole, self.k, hint)

    def _completed(self, of_core: Result) -> Result:
        score, states = of_core
        if isinstance(states, Ranked):
            return Result(score, self.reduced.ranked(states))
        return Result(score, self.reduced.completed(states[:, 0]).astype(np.int32)[:, None])


def _contracted(scores: Scores, alive: Array, k: int | None, hint: Indices) -> Result:
    """The best among the states that are `alive`. A variable that has only one of those is no index."""
    states = Segments(scores.sizes)
    certain = states.sum(alive.astype(np.intp)) == 1
    known = states.sum(alive * within_runs(states.lengths)) * certain
    rest = scores.fixing(certain, known)
    free, nothing, settings = np.flatnonzero(rest.sizes > 1), np.zeros((0, 1), np.int32), current_options()
    network, tables = rest.as_network(alive[~states.spread(certain) | alive], hint)
    if (
        plan := plan_for(network, task := Task("max", tuple(free.tolist()), k), 0, None)
    ).order.cost <= _CHEAP:
        score, found = run_concrete(fitted_for_concrete(plan, settings), tables, nothing, None, settings)
    else:
        score, found = contract(network, tables, task, nothing)

    def with_known(own: Array) -> Array:
        every = np.empty((len(known), *own.shape[1:]), np.int32)
        every.T[...], every[free] = known, own
        return every

    return Result(score + rest.constant, map_states(with_known, found))
