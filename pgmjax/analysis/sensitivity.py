"""Sensitivity analysis: how one posterior probability depends on each parameter of a Bayesian network."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, final

import jax
import numpy as np

from pgmjax.analysis.information import components
from pgmjax.contraction.counts import log_gradient
from pgmjax.contraction.network import Network
from pgmjax.contraction.runner.devices import on_device
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.semiring import Values
from pgmjax.contraction.tables import Tables, without_cancelling
from pgmjax.core.aliases import ArrayLike
from pgmjax.core.arrays import Array, as_floats, constant, is_traced, namespace, nan_unless, nan_where
from pgmjax.core.errors import EvidenceError, ModelError, listing
from pgmjax.core.labels import GAP, Domain, Label
from pgmjax.core.matrices import set_at
from pgmjax.core.module import Module
from pgmjax.core.names import Name
from pgmjax.core.options import options
from pgmjax.core.parameters import row_index, scalar
from pgmjax.factors.compact.labelled import normalised
from pgmjax.inference.evidence import Evidence, Weights
from pgmjax.inference.impossible import report_impossible
from pgmjax.inference.product import Product
from pgmjax.inference.question import TOTAL, Question

if TYPE_CHECKING:
    import pandas as pd


# An entry of the answer takes about this many times the room of a float.
_CELLS = 12


class _ParameterArray(NamedTuple):
    """One array of a CPD, as (rows, columns). If its kind is "rows", each row is a distribution."""

    block: int
    # The array's name in a compact CPD, or None for a table.
    key: str | None
    kind: Literal["rows", "chances", "real"]
    # Where the entries stand in the flat array, and what they are.
    places: Array
    values: Array
    # If the entries are P(state | parents), the label of each column and the parents' labels for each row.
    states: tuple[Label, ...] = ()
    parents: list[dict[Name, Label]] | None = None
    # Otherwise each entry's name, such as "probs[0]".
    names: list[str] | None = None


@final
class SensitivityFunction(Module):
    """The result of `sensitivity_function`: P(target | given) = (a s + b) / (c s + d), as one probability s moves.

    Call it with a value of s. For many cases the coefficients have a leading axis of rows, against which s is
    broadcast.

    Attributes:
        value: The value that the probability has in the model.
    """

    _leaves = "value", "_joint", "_total"
    value: Array
    # P(target, given) and P(given), over one scale, at s = 0 and at s = 1.
    _joint: tuple[Array, Array]
    _total: tuple[Array, Array]
    index: Any = None

    @property
    def coefficients(self) -> tuple[Array, Array, Array, Array]:
        """a, b, c and d, scaled so that the greater of d and c + d is 1."""
        (b, a), (d, c) = self._joint, self._total
        return scalar(a - b), scalar(b), scalar(c - d), scalar(d)

    def to_pandas(self) -> "pd.Series | pd.DataFrame":
        """The coefficients as a Series by name; or for many cases, a DataFrame with a row for each."""
        import pandas as pd

        table, names = np.stack(self.coefficients, -1), list("abcd")
        if table.ndim == 1:
            return pd.Series(table, names)
        return pd.DataFrame(table.reshape(-1, 4), row_index(table.shape[:-1], self.index), names)

    def __call__(self, s: ArrayLike) -> Array:
        """P(target | given) at another value of the parameter.

        Args:
            s: The value, from 0 to 1, or an array of them.

        Returns:
            The probability. It is NaN at an end that makes the evidence impossible.
        """
        s, n0, n1, d0, d1 = self._beside(_probability(s, "the parameter"))
        with np.errstate(invalid="ignore"):
            return scalar(((1 - s) * n0 + s * n1) / ((1 - s) * d0 + s * d1))

    def derivative(self, s: ArrayLike | None = None) -> Array:
        """The slope of the function.

        Args:
            s: The value of the parameter, or an array of them. By default, its present `value`.

        Returns:
            The derivative of P(target | given) there.
        """
        s, n0, n1, d0, d1 = self._beside(_probability(self.value if s is None else s, "the parameter"))
        total = (1 - s) * d0 + s * d1
        with np.errstate(invalid="ignore"):
            return scalar((n1 * d0 - n0 * d1) / total / total)

    def range(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> tuple[Array, Array]:
        """How far the parameter may move while P(target | given) stays within bounds.

        Args:
            low: The least probability that is allowed.
            high: The greatest.

        Returns:
            The least and the greatest such value of the parameter. Both are NaN if there is none.
        """
        low, high = _probability(low, "low"), _probability(high, "high")
        if not is_traced(low, high) and (low > high).any():
            raise EvidenceError(f"low ({low}) must not be above high ({high})")
        low, high, n0, n1, d0, d1 = self._beside(low, high)
        xp = namespace(low, high, n0)
        # If the evidence is impossible at one end, the probability is everywhere what it is at the other.
        n0, d0 = xp.where(d0 == 0, n1, n0), xp.where(d0 == 0, d1, d0)
        n1, d1 = xp.where(d1 == 0, n0, n1), xp.where(d1 == 0, d0, d1)
        least, most, empty = xp.zeros_like(n0), xp.ones_like(n0), xp.isnan(n0) | ~(low <= high)
        # Each bound holds where a line through these two ends is not negative.
        # Rounding may put a certainty above 1, so that bound is left out.
        below = [xp.where(high == 1, 0, high * total - joint) for joint, total in ((n0, d0), (n1, d1))]
        for first, last in (n0 - low * d0, n1 - low * d1), below:
            root = first / xp.where(first == last, 1, first - last)
            least = xp.maximum(least, xp.where(first < 0, root, 0))
            most = xp.minimum(most, xp.where(last < 0, root, 1))
            empty |= (first < 0) & (last < 0)
        # Bounds that are equal meet in one point, which rounding must not lose.
        most = xp.maximum(least, most)
        return scalar(nan_where(empty, least)), scalar(nan_where(empty, most))

    def _beside(self, *arrays: Array) -> Any:
        arrays = (*arrays, *self._joint, *self._total)
        return namespace(*arrays).broadcast_arrays(*arrays)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self._total[0]):
            return f"<SensitivityFunction: cases of shape {np.shape(self._total[0])}>"
        return "<SensitivityFunction: ({:.6g} s + {:.6g}) / ({:.6g} s + {:.6g})>".format(*self.coefficients)


def sensitivity(product: Product, evidence: Evidence, target: Any) -> "pd.DataFrame":
    """Every parameter with the derivative of P(target | evidence), the greatest in size first."""
    return _frame(product, *derivatives_of(product, evidence, target)[:2], evidence)


def derivatives_of(
    product: Product, evidence: Evidence, target: Any
) -> tuple[list[_ParameterArray], Array, Array]:
    """The parameters, the (rows, parameters) derivatives of P(target | evidence), and that probability in each row."""
    _check_directed(product)
    if product.tracers or is_traced(evidence.codes, evidence.soft):
        raise ModelError(
            "sensitivity gives a DataFrame, which cannot be traced. Use sensitivity_function, or jax.grad of query."
        )
    product, rows = product.validated(), evidence.codes.shape[1]
    groups = [group for block in range(len(product.blocks)) for group in _parameter_arrays(product, block)]
    check_result_fits(_CELLS * rows * sum(group.values.size for group in groups))
    both = _with_and_without_target(product.domain, evidence, target)
    question = Question(product, both, ())
    with options(dtype="float64"):
        joint, total = question.ask(TOTAL).log_total.reshape(2, rows)
    if not (possible := total > -np.inf).all():
        report_impossible(possible, evidence, product.domain, raises=True)
    network, tables, codes, pull_back = _lowered(question)
    by_entry = _gradient(network, tables, codes, joint, np.where(possible, total, np.inf))
    by_entry *= _bearing_on(product.domain.numbered(list(target)), network, tables)
    by_parameter, found = pull_back(by_entry), [np.empty((rows, 0))]
    for group in groups:
        if group.key is None:
            gradient = by_entry[:, tables.bounds[group.block] + group.places]
        elif group.block in by_parameter:
            gradient = np.reshape(by_parameter[group.block][group.key], (rows, group.values.size))[
                :, group.places
            ]
        else:
            gradient = np.zeros((rows, *group.places.shape))
        gradient = _rescaled(np.asarray(gradient), group.values) if group.kind == "rows" else gradient
        found.append(gradient.reshape(rows, group.values.size))
    derivatives = np.where(possible[:, None], np.concatenate(found, axis=1) + 0.0, np.nan)
    return groups, derivatives, np.exp(joint - np.where(possible, total, np.nan))


def sensitivity_function(
    product: Product, evidence: Evidence, target: Any, *entry: Any
) -> SensitivityFunction:
    """Both totals are linear in the parameter, so their values at its two ends give the whole function."""
    _check_directed(product)
    product = product.validated()
    group, row, column = _find_entry(product, *entry)
    both = _with_and_without_target(product.domain, evidence, target)
    with options(dtype="float64"):
        ends = [
            Question(end, both, ()).ask(TOTAL).log_total
            for end in _at_zero_and_one(product, group, row, column)
        ]
    xp = namespace(*ends)
    logs = xp.stack(ends).reshape(2, 2, evidence.codes.shape[1])
    scale = constant(logs[:, 1].max(0))
    impossible = Question(product, evidence, (), xp is not np).impossible(scale)
    if impossible is not None:
        scale = nan_where(impossible, scale)
    (n0, d0), (n1, d1) = xp.exp(logs - scale[None, None]).reshape(2, 2, *evidence.shape)
    value = scalar(group.values[row, column])
    return SensitivityFunction._of(value=value, _joint=(n0, n1), _total=(d0, d1), index=evidence.index)


def _check_directed(product: Product) -> None:
    """Refuse a model whose parameters are not those of CPDs."""
    if not all(form.conditional for form in product.structure.forms):
        raise ModelError(
            "sensitivity is to the entries of CPDs, and this model has potentials, whose entries are free and "
            "may be tied. Use jax.grad(lambda model: model.query(variable, given)[label])(model) for those."
        )


def _parameter_arrays(product: Product, block: int) -> list[_ParameterArray]:
    """The parameters of one CPD of a validated product."""
    cpd: Any = product.blocks[block].factor(0, product.domain)
    if (rows := cpd.as_labelled_rows()) is not None:
        return [
            _ParameterArray(block, rows.key, "rows", rows.places, rows.values, rows.states, rows.contexts)
        ]
    if cpd.parameters.keys() - cpd.KINDS.keys():
        raise ModelError(
            f"{cpd.title()} keeps its parameters in a network of its own: put its to_table() there"
        )
    found = []
    for key, array in cpd.parameters.items():
        kind: Any = cpd.KINDS[key]
        places = np.arange(array.size).reshape(-1, array.shape[-1] if kind == "rows" else 1)
        values = array.reshape(places.shape)
        names = [key + (str(list(at)) if at else "") for at in np.ndindex(array.shape)]
        found.append(
            _ParameterArray(
                block, key, kind, places, normalised(values) if kind == "rows" else values, names=names
            )
        )
    return found


def _find_entry(
    product: Product, variable: Name, state: Any, parents: Any, name: Any
) -> tuple[_ParameterArray, int, int]:
    """The group, row and column of a parameter, from what the table of derivatives calls it."""
    domain, structure = product.domain, product.structure
    if (factor := structure.owners.get(domain.number(variable))) is None:
        raise EvidenceError(f"{variable} is an input, and so has no CPD")
    groups = _parameter_arrays(product, structure.factor_at(factor)[0])
    for group in groups:
        if group.parents is not None:
            if not isinstance(parents := {} if parents is None else parents, Mapping):
                raise EvidenceError(f"parents= must be a dict of labels, not a {type(parents).__name__}")
            labels = {each: _label(product, each, label) for each, label in parents.items()}
            if labels not in group.parents:
                raise EvidenceError(
                    f"the CPD of {variable} has no row for parents={labels}. Its rows are {listing(group.parents, 4)}"
                )
            return group, group.parents.index(labels), group.states.index(_label(product, variable, state))
        if group.names and name in group.names:
            row, column = divmod(group.names.index(name), group.places.shape[1])
            return group, row, column
    names = [each for group in groups for each in group.names or ()]
    raise EvidenceError(
        f"parameter= must name one of the parameters of {variable} ({listing(names) or 'it has none'})"
    )


def _label(product: Product, name: Name, label: Any) -> Label:
    domain = product.domain
    if (at := domain.position(domain.number(name), label)) == GAP:
        raise EvidenceError(f"{name} needs one of its states ({listing(domain[name])})")
    return domain[name][at]


def _at_zero_and_one(product: Product, group: _ParameterArray, row: int, column: int) -> list[Product]:
    """The product with one probability at 0, and at 1. The rest of its row keeps its proportions."""
    block = product.blocks[group.block]
    cpd: Any = block.factor(0, product.domain)
    values = group.values[row]
    what = f"{cpd.title()}: {group.names[row * len(values) + column] if group.names else 'that entry'}"
    shared = group.key is not None and getattr(cpd.signature.spec, "shared", False)
    if group.kind == "real" or (shared and group.key == "effects" and len(cpd.scope) > 2):
        cause = "is not a probability" if group.kind == "real" else "is tied among the parents"
        raise ModelError(f"{what} {cause}, so the query is no ratio of linear functions of it")
    own = (np.arange(len(values)) == column).astype(values.dtype)
    rest = (1 - own) * (values if len(values) > 2 else 1)
    if group.kind == "rows":
        if not is_traced(rest) and not rest.any():
            raise ModelError(
                f"{what} is 1, so the rest of its row has no proportions to keep. Ask about an entry that is 0."
            )
        rest = rest / rest.sum()
    found = []
    for end in rest, own:
        blocks = list(product.blocks)
        array = block.parameters if group.key is None else block.parameters.parameters[group.key]
        end = Values.log(end) if block.form.is_log else end
        array = set_at(array.flatten(), group.places[row], end).reshape(array.shape)
        if group.key is not None:
            array = cpd.of(cpd.signature, {**cpd.parameters, group.key: array})
        blocks[group.block] = block._replace(parameters=array)
        found.append(Product(product.structure, blocks, True))
    return found


def _with_and_without_target(domain: Domain, evidence: Evidence, target: Any) -> Evidence:
    """All rows with the target as further evidence, and then all of them as they are."""
    if not isinstance(target, Mapping) or not target:
        raise EvidenceError(f"the target must be a dict of labels, such as {{'rain': 'yes'}}, not {target!r}")
    rows = evidence.codes.shape[1]

    def twice(array: Array, axis: int) -> Array:
        return namespace(array).concatenate([array, array], axis)

    soft = {v: weights.by_row(lambda each: twice(each, 0)) for v, weights in evidence.soft.items()}
    for name, label in target.items():
        variable = domain.number(name)
        if (at := domain.position(variable, label)) == GAP:
            raise EvidenceError(f"the target needs one of the states of {name} ({listing(domain[name])})")
        wanted = (np.arange(domain.sizes[variable]) == at) | (np.arange(2 * rows) >= rows)[:, None]
        weights, is_log = soft.get(variable, Weights(np.ones(wanted.shape[1])))
        weights = weights.reshape(-1, wanted.shape[1])
        soft[variable] = Weights(
            weights + np.where(wanted, 0, -np.inf) if is_log else weights * wanted, is_log
        )
    invalid = None if evidence.invalid is None else twice(evidence.invalid, 0)
    return evidence._replace(codes=twice(evidence.codes, 1), soft=soft, shape=(2 * rows,), invalid=invalid)


def _lowered(question: Question) -> tuple[Network, Tables, Array, Callable[[Array], dict[int, Any]]]:
    """The question's tensors, and a function from derivatives by their values to those by compact parameters."""
    product, jobs = question.product, []
    if not question.shape.compact:
        return *question.job[:2], question.job_codes, lambda _: {}

    def entries(parameters: dict[int, Any]) -> Array:
        blocks = list(product.blocks)
        for at, own in parameters.items():
            cpd = blocks[at].parameters
            blocks[at] = blocks[at]._replace(parameters=cpd.of(cpd.signature, own))
        traced = Question(Product(product.structure, blocks, True), question.evidence, ())
        jobs.append((traced.job.network, traced.job.tables.holding(None)))
        return traced.job.tables.entries, traced.job_codes

    blocks = [product.structure.compact[factor] for factor in question.shape.compact]
    parameters = {at: product.blocks[at].parameters.parameters for at in blocks}
    with on_device(dtype=np.float64):
        values, pull, codes = jax.vjp(jax.jit(entries), parameters, has_aux=True)
    network, tables = jobs[0][0], jobs[0][1].holding(np.asarray(values))

    def pull_back(gradient: Array) -> dict[int, Any]:
        # An entry that is a logarithm moves its value by that value.
        with on_device(dtype=np.float64):
            found = jax.vmap(pull)(gradient * np.exp(np.where(tables.log_mask, tables.entries, 0)))[0]
            return jax.tree.map(np.asarray, found)  # type: ignore[no-any-return]

    return network, tables, np.asarray(codes), pull_back


def _gradient(network: Network, tables: Tables, codes: Array, joint: Array, total: Array) -> Array:
    """(rows, entries): the derivative of joint / total, from the logarithms of both in each row."""
    rows = len(total)
    gradient, of_total = np.zeros((2, rows * len(tables.entries)))
    signs, scales = np.repeat([1, -1], rows), np.concatenate([-total, joint - 2 * total])
    for columns, places, logs in log_gradient(network, tables, codes):
        terms = signs[columns] * np.exp(logs + scales[columns])
        shares = np.exp(logs + tables.logs[places] - total[columns % rows]) * (columns >= rows)
        places = (places + columns % rows * len(tables.entries)).ravel()
        np.add.at(gradient, places, terms.ravel())
        np.maximum.at(of_total, places, shares.ravel())
    gradient, of_total = (each.reshape(rows, len(tables.entries)).T for each in (gradient, of_total))
    return without_cancelling(gradient, np.exp(tables.logs)[:, None], of_total, tables.segments).T


def _bearing_on(variables: tuple[int, ...], network: Network, tables: Tables) -> Array:
    """Which entries the evidence has not cut off from some variables. The others' derivatives are mere rounding."""
    parts = components([*network.free, variables])
    connected = np.zeros(len(tables.is_log), bool)
    connected[np.array(network.tables)[parts[:-1] == parts[-1]]] = True
    return tables.segments.spread(connected)


def _rescaled(gradient: Array, values: Array) -> Array:
    """Each entry's derivative as the rest of its row makes room for it in proportion."""
    if values.shape[-1] <= 2:
        return gradient - gradient[..., ::-1]
    with np.errstate(invalid="ignore"):
        found = gradient - _of_others(gradient * values) / _of_others(values)
    # Beside an entry of 1 there are no proportions, so it has a derivative only if any would give the same.
    *at, column = np.nonzero(np.broadcast_to(_of_others(values) == 0, gradient.shape))
    each = np.take_along_axis(
        gradient[*at], (column[:, None] + np.arange(values.shape[-1])) % values.shape[-1], 1
    )
    same = np.isclose(each[:, 1:], each[:, 1:2], rtol=1e-12, atol=0).all(1)
    found[*at, column] = np.where(same, each[:, 0] - each[:, 1], np.nan)
    return found


def _of_others(array: Array) -> Array:
    """The sum of each entry's row without it. Subtracting it from the whole would lose the small ones."""
    sums = np.zeros_like(array)
    sums[..., 1:] += array[..., :-1].cumsum(-1)
    sums[..., :-1] += array[..., :0:-1].cumsum(-1)[..., ::-1]
    return sums


def _frame(
    product: Product, groups: list[_ParameterArray], derivatives: Array, evidence: Evidence
) -> "pd.DataFrame":
    import pandas as pd

    labels: dict[str, list[Any]] = {"variable": [], "state": [], "parents": [], "value": [], "parameter": []}
    for group in groups:
        (count, width), size = group.places.shape, group.places.size
        labels["variable"] += [product.domain.names[product.blocks[group.block].form.indices[0, -1]]] * size
        labels["state"] += (group.states or (None,) * width) * count
        labels["parents"] += [each for each in group.parents or () for _ in range(width)] or [None] * size
        labels["value"] += group.values.ravel().tolist()
        labels["parameter"] += group.names or [None] * size
    order = np.argsort(-abs(derivatives), axis=1, kind="stable")
    # As objects, since pandas would make floats of whole labels that stand beside a None.
    table = pd.DataFrame(
        {k: pd.Series(c, dtype=float if k == "value" else object) for k, c in labels.items()}
    )
    table = table.take(order.ravel())
    table.insert(4, "derivative", np.take_along_axis(derivatives, order, 1).ravel())
    table.index = ranks = pd.RangeIndex(order.size)
    if evidence.shape:
        cases = row_index(evidence.shape, evidence.index).repeat(order.shape[1]).to_frame(index=False)
        cases.insert(cases.shape[1], "rank", ranks % order.shape[1], allow_duplicates=True)
        table.index = pd.MultiIndex.from_frame(cases.rename(columns={0: "case"}))
    return table if any(labels["parameter"]) else table.drop(columns="parameter")


def _probability(given: Any, what: str) -> Array:
    try:
        array = as_floats(given, labels=False)
    except (TypeError, ValueError) as error:
        raise EvidenceError(f"{what} must be a number from 0 to 1 ({error})") from None
    valid = (array >= 0) & (array <= 1)
    if is_traced(array):
        return array * nan_unless(valid, 1)
    if not valid.all():
        raise EvidenceError(f"{what} must be from 0 to 1, not {array[~valid][0]}")
    return array
