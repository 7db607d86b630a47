"""A density with continuous variables, what is left once they are integrated out, and a Gaussian field."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, final

import numpy as np

from pgmjax.contraction.gaussian.integrate import Observed, integrate
from pgmjax.contraction.gaussian.moments import GaussianMoments, Want
from pgmjax.contraction.gaussian.pattern import Pattern, Quadratic, less_products
from pgmjax.contraction.network import Indices
from pgmjax.core.arrays import Array, constant, is_traced, namespace, padded_rows, traced_dtype, unshared
from pgmjax.core.caching import lazy
from pgmjax.core.errors import EvidenceError, ModelError, listing
from pgmjax.core.labels import Domain, default_states, picked
from pgmjax.core.matrices import set_at
from pgmjax.core.names import Name
from pgmjax.factors.cpd import ContinuousCPD
from pgmjax.factors.tables.block import Block, Form
from pgmjax.factors.tables.factor import Factor
from pgmjax.inference.engine import JointArrays, StateArrays, as_factor, as_factors
from pgmjax.inference.evidence import Asked, Evidence, Variables
from pgmjax.inference.impossible import blanked, unanswered
from pgmjax.inference.planned import Contraction
from pgmjax.inference.product import Product, Structure


class LogTable(NamedTuple):
    """A factor on some discrete variables for each row: (their joint states, rows) logarithms."""

    scope: Indices
    entries: Array
    # Further factors, as values: 1, or a zero whose derivative no logarithm could carry.
    zeros: Array | None = None


class Part(NamedTuple):
    """Continuous variables that are Gaussian in each joint state of `scope`, and that no other part leaves free."""

    scope: Indices
    # Their numbers, ascending. The form counts them from 0.
    variables: Array
    form: Quadratic
    log_scale: Array
    stiff: bool = False

    def observed(self, given: Evidence) -> Observed:
        """What is known of its own variables."""
        if len(self.variables) == len(given.observed.fixed):
            return given.observed
        return Observed._make(each[unshared(self.variables)] for each in given.observed)

    def want(self, kind: str, variables: Array) -> Want:
        """A task on some of its variables."""
        if not len(variables):
            return Want()
        weighed = bool(self.scope) or kind == "means"
        return Want(kind, tuple(self.variables.searchsorted(variables).tolist()), weighed)  # type: ignore[arg-type]


class Joint(ABC):
    """A discrete product, times parts that can be integrated, times tables that need their variables observed."""

    variables: Variables
    product: Product | None = None
    normalised: bool
    # The continuous variables that are not Gaussian given their parents.
    leaves: Mapping[int, ContinuousCPD] = {}

    @abstractmethod
    def parts(self, given: Evidence, asked: Asked, together: bool = False) -> list[Part]:
        """The parts that bear on a question. If its continuous variables go `together`, they are in the first."""

    def components(self, given: Evidence, asked: Asked) -> int:
        """The most joint states that one of those parts has."""
        return 1

    def rows_at_once(self, given: Evidence) -> int:
        """How many rows' totals to find together."""
        return given.rows

    def tables(self, given: Evidence, asked: Asked) -> list[LogTable]:
        """The tables that bear on a question."""
        return []

    def stages(self, given: Evidence) -> list[Asked]:
        """Sets of variables, each of which can be drawn exactly once those before it have been."""
        return [self.variables.asked(None)]

    def mixed_variables(self, given: Evidence) -> Array:
        """Which continuous variables have draws that depend on those of discrete ones."""
        return np.zeros(len(self.variables.continuous), bool)

    def centred(self, given: Evidence, keep_scale: bool = False) -> tuple["Joint", Evidence]:
        """The same question about the distances from the mean, so that ln Z is small enough to subtract.

        With `keep_scale`, ln Z stays what it was.
        """
        return self, given

    def has_large_scale(self) -> bool:
        """Whether its constant is so large that ln Z must be found from `centred`, or else lose digits."""
        return False

    def solve(self, part: Part, given: Evidence, want: Want, noise: Array = None) -> GaussianMoments:
        """Integrate a part, and refuse one whose integral diverges or whose digits are lost."""
        found = integrate(part.form, part.observed(given), want, part.stiff, noise)
        if found.failed is not None and not is_traced(found.failed) and found.failed.any():
            rows = found.failed.any((0, 1))
            at, index = int(rows.argmax()), given.index
            names = listing(self._blamed(part, given, found.failed[..., at].any(1), at))
            row = f"row {at if index is None else index[at]}: " * (len(rows) > 1)
            if part.stiff:
                raise ModelError(
                    f"{row}the variances of ({names}) are too far beyond their noise for float64, and the graph "
                    "is too dense to eliminate in more digits. Observe some of them, or give them tighter priors."
                )
            raise ModelError(
                f"{row}the integral diverges: the information matrix is not positive definite over ({names})"
            )
        if (part.stiff or not self.normalised) and not is_traced(found.log_total):
            self._check_range(part, found, want)
        return found._replace(log_total=found.log_total + part.log_scale.astype(found.log_total.dtype))

    def _check_range(self, part: Part, found: GaussianMoments, want: Want) -> None:
        """Refuse numbers that multiply up, as weights do along a path, to more than float64 holds."""
        if not all(np.isfinite(each).all() for each in found[:-1] if each is not None):
            variables = part.variables[list(want.variables) or slice(None)]
            names = listing(picked(self.variables.continuous.names, variables))
            raise ModelError(f"the means, variances or density of {names} go beyond the range of float64")

    def _blamed(self, part: Part, given: Evidence, failed: Array, row: int) -> list[Name]:
        """The variables that failed, and their free neighbours, through which a failed pivot came to fail."""
        i, j = part.form.pattern.edges
        blamed = failed.copy()
        blamed[j[failed[i]]] = True
        blamed &= np.isnan(part.observed(given).values[:, row])
        return [self.variables.continuous.names[v] for v in part.variables[blamed].tolist()]


# The name of one more variable, whose state is the number of the row.
_ROW = object()


@final
class Discrete:
    """What is left once the continuous variables have become log-tables: a product with further tables.

    The tables on no variable are added up in `constant`, which every `log_total` includes.
    """

    def __init__(self, product: Product | None, evidence: Evidence, tables: list[LogTable]) -> None:
        self.rows = evidence.codes.shape[1]
        self.constant = sum(
            [entries[0] for scope, entries, _ in tables if not scope], np.zeros(self.rows, np.float32)
        )
        self.product, self.evidence = product, evidence
        tables = [table for table in tables if table.scope]
        self._idle = not tables and not evidence.variables
        if tables:
            assert product is not None
            self.product, self.evidence = _extended(product, evidence, tables)
        self._log_total = self.constant if self._idle else None

    @property
    def engine(self) -> Contraction:
        assert self.product is not None
        return Contraction(self.product)

    def _whole(self, log_total: Array) -> Array:
        return log_total + self.constant.astype(traced_dtype(log_total, self.constant) or float)

    def log_total(self) -> Array:
        """ln of the sum over the discrete variables. Once `posteriors` has found some, it is known."""
        if self._log_total is None:
            self._log_total = self._whole(self.engine.log_partition(self.evidence))
        return self._log_total

    def joint(self, scope: Indices) -> JointArrays:
        """The joint posterior of some variables."""
        if not scope:
            return JointArrays(self.log_total(), (), None)
        found = self.engine.joint(self.evidence, Asked(discrete=scope))
        return found._replace(log_total=self._whole(found.log_total))

    def posteriors(self, scopes: Iterable[Indices]) -> dict[Indices, Factor]:
        """The joint posterior of each scope, with one pass for all single variables."""
        scopes, found = dict.fromkeys(scope for scope in scopes if scope), dict[Indices, Factor]()
        if singles := tuple(scope[0] for scope in scopes if len(scope) == 1):
            each = self.engine.marginals(self.evidence, Asked(discrete=singles))
            self._log_total = self._whole(each.log_total)
            factors = as_factors(
                each, singles, self.engine.variables, self.evidence, unanswered(self._log_total)
            )
            found = dict(zip([(v,) for v in singles], factors.values()))
        for scope in scopes:
            if len(scope) > 1:
                self._log_total = (joint := self.joint(scope)).log_total
                asked = self.engine.domain.subset(joint.scope)
                found[scope] = as_factor(joint, asked, self.evidence, unanswered(joint.log_total))
        return found

    def best(self, variables: Indices) -> StateArrays:
        """The most probable states. They are 0 in an impossible row, so that they can index."""
        if self._idle and not variables:
            nothing = np.zeros((0, self.rows), np.int32)
            return StateArrays(self.constant, nothing, None, np.zeros(self.rows, np.float32))
        return self._usable(self.engine.best(self.evidence, Asked(discrete=variables)).normalised())

    def k_best(self, variables: Indices, k: int) -> StateArrays:
        """The k most probable. With no variable, there is only the one empty state."""
        if not variables:
            log_total = self.log_total()
            return StateArrays(log_total, np.zeros((0, 1, self.rows), np.int32), None, 0 * log_total[None])
        return self._usable(self.engine.k_best(self.evidence, Asked(discrete=variables), k).normalised())

    def draw(self, draws: int, seed: Any) -> StateArrays:
        """The same for draws of every variable."""
        if self.product is None:
            return StateArrays(self.constant, np.zeros((0, draws, self.rows), np.int32))
        return self._usable(self.engine.draw(self.evidence, draws, seed))

    def _usable(self, found: StateArrays) -> StateArrays:
        log_total = self._whole(found.log_total)
        return found._replace(log_total=log_total, codes=blanked(found.codes, unanswered(log_total), 0))


def _extended(product: Product, evidence: Evidence, tables: list[LogTable]) -> tuple[Product, Evidence]:
    """The product times the tables. If rows differ, the tables have a further variable that each row fixes."""
    domain, rows, blocks = product.domain, evidence.codes.shape[1], []
    padded, by_row = padded_rows(max(rows, 1)), rows != 1
    invalid = evidence.invalid
    logs = [(scope, entries, True) for scope, entries, _ in tables]
    for scope, entries, is_log in logs + [
        (scope, zeros, False) for scope, _, zeros in tables if zeros is not None
    ]:
        xp, shape = namespace(entries), tuple(domain.sizes[variable] for variable in scope)
        entries = xp.broadcast_to(entries, (len(entries), rows))
        if is_traced(entries):
            # NaN in a table would spoil all rows, and not just its own.
            wrong = ~(entries < np.inf).all(0)
            entries = xp.where(wrong[None], 0, entries)
            invalid = wrong if invalid is None else wrong | invalid
        if by_row:
            entries = xp.pad(entries.T, [(0, padded - rows), (0, 0)])
            scope, shape = (len(domain), *scope), (padded, *shape)
        form = Form(np.array(scope, np.int32).tobytes(), 1, shape, False, is_log, False)
        blocks.append(Block(form, entries.reshape(shape), True))
    if by_row:
        numbers, at = np.arange(rows, dtype=np.int32)[None], len(evidence.hard)
        codes = namespace(evidence.codes).concatenate([evidence.codes[:at], numbers, evidence.codes[at:]])
        evidence = evidence._replace(hard=(*evidence.hard, len(domain)), codes=codes)
        domain = Domain((*domain.names, _ROW), (*domain.labels, default_states(padded)))
    structure = Structure(domain, (*product.structure.forms, *[block.form for block in blocks]))
    return Product(structure, product.blocks + blocks, product.checked), evidence._replace(invalid=invalid)


class Solved(NamedTuple):
    """A part, those of the variables of interest that it holds, and what was found of them."""

    part: Part
    variables: Array
    moments: GaussianMoments


@final
class Integrals:
    """Finds the `kind` of moments for the continuous variables asked about, which leaves a `discrete` question."""

    def __init__(self, joint: Joint, given: Evidence, asked: Asked, kind: str) -> None:
        self.joint, self.given, self.asked = joint, given, asked
        # Asked for first, since they may refuse the question.
        self.tables = joint.tables(given, asked)
        self.solved = []
        wanted = free_among(given, asked)
        for at, part in enumerate(joint.parts(given, asked, kind == "joint")):
            variables = part.variables[wanted[part.variables]]
            if kind == "joint":
                variables = np.array(() if at else asked.continuous, np.intp)
            self.solved.append(Solved(part, variables, joint.solve(part, given, part.want(kind, variables))))
        self.discrete = self.with_totals([each.moments.log_total for each in self.solved])

    def with_totals(self, totals: list[Array], *more: LogTable) -> Discrete:
        """The discrete question in which each part counts for this much, with some `more` tables."""
        tables = [LogTable(each.part.scope, total) for each, total in zip(self.solved, totals)]
        return Discrete(self.joint.product, self.given, [*tables, *self.tables, *more])

    def columns(self, start: Array, found: list[tuple[Array, Array]]) -> Array:
        """(variables asked, rows), from (all variables, rows) and what was found of some of them."""
        asked = np.array(self.asked.continuous, np.intp)
        if len(found) == 1 and np.array_equal(found[0][0], asked):
            numbers = found[0][1]
        else:
            places = set_at(np.zeros(len(start), np.intp), asked, np.arange(len(asked)))
            dtype = np.result_type(*[numbers.dtype for _, numbers in found] or [start.dtype])
            numbers = start[asked].astype(dtype)
            for variables, each in found:
                numbers = set_at(numbers, places[variables], each)
        return namespace(numbers).broadcast_to(numbers, (len(asked), self.given.rows))


def free_among(given: Evidence, asked: Asked) -> Array:
    """A mask of the continuous variables asked about that some row leaves free."""
    fixed = given.observed.fixed
    return set_at(np.zeros_like(fixed), np.array(asked.continuous, np.intp), True) & ~fixed


def refuse_leaves(joint: Joint, given: Evidence, asked: Asked, what: str) -> None:
    """Refuse a question that only Gaussian variables can answer."""
    for leaf in joint.leaves.keys() & asked.continuous:
        if not given.observed.fixed[leaf]:
            raise EvidenceError(
                f"{joint.leaves[leaf].child} is not Gaussian, so it has no {what}. Leave it out, or ask for it alone."
            )


# Rounding constants of this size costs ln Z its tenth decimal.
_LARGE = 1e6


@final
class Triangle:
    """The places of a symmetric matrix's entries: the whole diagonal, and then some pairs above it."""

    def __init__(self, variables: Variables, rows: Array, columns: Array) -> None:
        self.variables, self.rows, self.columns = variables, rows, columns
        self.size = len(variables.names)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Triangle)
            and (self.pattern, self.variables.names) == (other.pattern, other.variables.names)
        )

    def __hash__(self) -> int:
        return hash(self.pattern)

    @lazy
    def pattern(self) -> Pattern:
        """The places in both triangles."""
        size, rows, columns = self.size, self.rows, self.columns
        return Pattern(size, np.append(rows, columns[size:]), np.append(columns, rows[size:]))

    def mirrored(self, entries: Array) -> Array:
        """The entries at the places of `pattern`."""
        return namespace(entries).concatenate([entries, entries[self.size :]])


@final
class GaussianField(Joint):
    """exp(Σ log_scale + potential·x - x'Jx/2), where J has these `entries` in its triangle."""

    normalised = False

    def __init__(self, triangle: Triangle, entries: Array, potential: Array, log_scale: Array) -> None:
        self.triangle, self.variables = triangle, triangle.variables
        self.entries, self.potential, self.log_scale = entries, potential, log_scale

    def parts(self, given: Evidence, asked: Asked, together: bool = False) -> list[Part]:
        triangle = self.triangle
        form = Quadratic(
            triangle.pattern, triangle.mirrored(self.entries)[:, None, None], self.potential[:, None, None]
        )
        return [Part((), np.arange(triangle.size), form, self.log_scale.sum().reshape(1, 1))]

    def centred(self, given: Evidence, keep_scale: bool = False) -> tuple[Joint, Evidence]:
        nothing, everything = self.variables.given(None), np.arange(self.triangle.size)
        (part,) = self.parts(nothing, Asked())
        # The centre only chooses coordinates, so no derivative need pass through it.
        still = part._replace(
            form=part.form._replace(entries=constant(part.form.entries), vector=constant(part.form.vector))
        )
        mean = self.solve(still, nothing, part.want("means", everything)).means
        if mean is None:
            return self, given
        if not is_traced(mean) and is_traced(values := given.observed.values):
            # The values' dtype must hold the centre exactly.
            mean = mean.astype(values.dtype).astype(mean.dtype)
        pattern, centre, xp = part.form.pattern, mean[:, 0, 0], namespace(mean, self.log_scale)
        slope = less_products(
            self.potential, pattern.rows, part.form.entries[:, 0, 0], centre[pattern.columns]
        )
        height = np.zeros(1)
        if keep_scale:
            # The exponent at the centre, and the constants that may all but cancel it.
            terms = xp.concatenate([self.potential, slope, self.log_scale.ravel()])
            times = xp.concatenate([centre / -2, centre / -2, -np.ones(self.log_scale.size)])
            height = less_products(height, np.zeros(len(terms), int), terms, times)
        field = GaussianField(self.triangle, self.entries, slope, height)
        return field, given._replace(
            observed=given.observed._replace(values=given.observed.values - mean[:, 0])
        )

    def has_large_scale(self) -> bool:
        if is_traced(self.entries, self.potential, self.log_scale):
            return False
        return bool(abs(self.log_scale).sum() > _LARGE) and self.is_definite()

    def is_definite(self) -> bool:
        """Whether J is positive definite, by more than rounding."""
        nothing = self.variables.given(None)
        try:
            self.solve(self.parts(nothing, Asked())[0], nothing, Want())
        except ModelError:
            return False
        return True
