"""Gradient fitting of a model's leaves, also where the model differs from example to example."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np

from pgmjax.contraction.runner.devices import on_device
from pgmjax.core.arrays import Array, padded_rows
from pgmjax.core.cases import Cases
from pgmjax.core.errors import ModelError
from pgmjax.core.labels import Domain, default_states
from pgmjax.factors.tables.block import Form
from pgmjax.inference.evidence import gather
from pgmjax.inference.impossible import without_row_warnings
from pgmjax.inference.product import Product, Structure
from pgmjax.learning.em import is_symmetric
from pgmjax.learning.gradient import Leaves, Objective, climb, differentiable, is_float
from pgmjax.learning.objectives import Likelihood, Method, Score, TableMap, by_own_tables, log_tables
from pgmjax.learning.rows import Rows
from pgmjax.learning.settings import Fit, Settings

# So many rows are enough to tell whether a start is symmetric.
_ROWS = 256


def starts_symmetric(model: Any, rows: Rows) -> bool:
    """Whether the model stands on a saddle that neither EM nor a gradient would leave."""
    if not rows.hidden or len(rows.cases) < 2:
        return False
    some = rows.cases if model._is_batch else rows.cases[:: -(-len(rows.cases) // _ROWS)]
    return is_symmetric([model.marginals(some, variables=rows.hidden)])


def fit_leaves(
    leaves: Leaves, model_of: Callable[[Any], Any], rows: Rows, method: Method, settings: Settings
) -> Fit[Any]:
    """The fit of one model to rows. `model_of` gives it from the arrays, traced or not."""
    objective, model = objective_of(leaves.arrays, model_of, rows, method), model_of(leaves.arrays)
    if model._is_batch and settings.batch_size is not None:
        raise ModelError(f"{model!r} has a chain for each row, and so cannot be cut into minibatches")
    symmetric = method is Likelihood and starts_symmetric(model, rows)
    return climb(objective, leaves, settings, rows.weights, rows.used, symmetric, exact=method is Likelihood)


def objective_of(start: list[Array], model_of: Callable[[Any], Any], rows: Rows, method: Method) -> Objective:
    """The score of some rows under the model that the arrays give, once it is known to allow them all.

    The model's `_tables` is its product if that is nothing but tables, and otherwise None.
    """
    model = model_of(start)
    product: Product | None = model._tables
    if product is None:
        check_likelihood(method, model)
        with without_row_warnings():
            rows.check_possible(model.log_prob(rows.cases))
        of_data = differentiable(lambda arrays, data: weighed(model_of(arrays).log_prob(data[0]), data[1]))
        return of_data((rows.cases, rows.weights))
    if not product.concrete.nonzero.all():
        with without_row_warnings():
            rows.check_possible(model.log_partition(rows.cases))

    def score_of(batch: Array | None) -> Score:
        cases, weights = (
            (rows.cases, rows.weights) if batch is None else (rows.cases[batch], rows.weights[batch])
        )
        return method(gather(product.domain, cases, None), weights, ())

    whole = cache(lambda: score_of(None))
    own = len(product.blocks) == len(start) and all(
        block.parameters is leaf for block, leaf in zip(product.blocks, start)
    )
    tables = TableMap(product.structure, lambda arrays, _: log_tables(model_of(arrays)._tables))

    def objective(arrays: list[Array], batch: Array | None) -> tuple[float, Any]:
        score = whole() if batch is None else score_of(batch)
        return by_own_tables(score, product.structure, arrays) if own else tables(score, arrays)

    return objective


def weighed(logs: Array, weights: Array) -> Array:
    """A traced sum in which a row of no weight counts for nothing, even if it is impossible."""
    return (weights * jax.numpy.where(weights > 0, logs, 0)).sum()


def check_likelihood(method: Method, model: object) -> None:
    """Refuse any other method, for a model that is not a product of tables."""
    if method is not Likelihood:
        raise ModelError(
            f"an approximation or pseudo-likelihood is for one product of tables, which {model!r} is not: it "
            "has compact CPDs, continuous variables, or padded or batched chains. Fit it by the likelihood."
        )


# --- Objectives for a model that differs from example to example, as a conditional random field's does.
#
# Examples whose inputs have the same shapes are stacked, and share their compiled code and their plan.

# The name of one more variable, whose state is the number of the example.
_EXAMPLE = object()


def alike(inputs: Sequence[Any]) -> list[list[int]]:
    """The numbers of the inputs, in groups that differ only in the entries of their arrays."""
    groups = defaultdict(list)
    for number, x in enumerate(inputs):
        leaves, tree = jax.tree.flatten(x)
        marks = [
            (np.shape(leaf), np.result_type(leaf))
            if _is_data(leaf)
            else leaf
            if isinstance(leaf, str)
            else id(leaf)
            for leaf in leaves
        ]
        groups[tree, *marks].append(number)
    return list(groups.values())


def _is_data(leaf: Any) -> bool:
    return (
        isinstance(leaf, int | float | np.ndarray | np.generic | jax.Array)
        and np.result_type(leaf).kind in "fiub"
    )


def of_group(
    model_of: Callable[[Any, Any], Any], start: Any, inputs: Sequence[Any], rows: Rows, method: Method
) -> Objective | None:
    """For inputs that are `alike`, with a row each; or None if the model needs to see their numbers to be built."""
    leaves, tree = jax.tree.flatten(inputs[0])
    stacked: list[Array] = [
        np.stack(each) if _is_data(each[0]) else None for each in zip(*map(jax.tree.leaves, inputs))
    ]
    stacked = [each.astype(float) if is_float(each) else each for each in stacked]

    def model_at(parameters: Any, arrays: list[Array]) -> Any:
        return model_of(
            parameters, jax.tree.unflatten(tree, [own if a is None else a for own, a in zip(leaves, arrays)])
        )

    def tables_at(parameters: Any, data: tuple[list[Array], Array]) -> list[Array]:
        tables = jax.vmap(lambda arrays, _: log_tables(model_at(parameters, arrays)._tables))(*data)
        return [table.swapaxes(0, 1) if form.stacked else table for form, table in zip(forms, tables)]

    def total(parameters: Any, data: tuple[list[Array], Cases, Array]) -> Array:
        logs = jax.vmap(lambda arrays, case: model_at(parameters, arrays).log_prob(case))(*data[:2])
        return weighed(logs, data[2])

    model = model_of(start, inputs[0])
    try:
        with on_device():
            jax.eval_shape(model_at, start, [None if each is None else each[0] for each in stacked])
    except (TypeError, IndexError, ModelError):
        return None
    if (product := model._tables) is None:
        check_likelihood(method, model)
        return differentiable(total)((stacked, rows.cases, rows.weights))
    forms, domain = product.structure.forms, product.domain

    @cache
    def tables_for(count: int) -> TableMap:
        larger = Domain((*domain.names, _EXAMPLE), (*domain.labels, default_states(count)))
        return TableMap(
            Structure(larger, tuple(_by_example(form, len(domain), count) for form in forms)), tables_at
        )

    def prepared(batch: Array, weights: Array) -> tuple[Score, Any]:
        evidence, numbers = gather(domain, rows.cases[batch], None), np.arange(len(batch), dtype=np.int32)
        codes = np.insert(evidence.codes, len(evidence.hard), numbers, axis=0)
        score = method(
            evidence._replace(hard=(*evidence.hard, len(domain)), codes=codes), weights, (len(domain),)
        )
        return score, (jax.tree.map(lambda each: each[batch], stacked), numbers)

    whole = cache(lambda: prepared(np.arange(len(inputs)), rows.weights))

    def objective(parameters: Any, batch: Array | None) -> tuple[float, Any]:
        if batch is None:
            score, data = whole()
        else:
            # Padded with examples of no weight, so that batches of about one size share their compiled code.
            spare = (0, padded_rows(len(batch)) - len(batch))
            score, data = prepared(np.pad(batch, spare, "edge"), np.pad(rows.weights[batch], spare))
        return tables_for(len(data[1]))(score, parameters, data)

    return objective


def _by_example(form: Form, variable: int, count: int) -> Form:
    packed = np.insert(form.indices, 0, variable, axis=1).astype(np.int32).tobytes()
    return form._replace(packed=packed, shape=(count, *form.shape))
