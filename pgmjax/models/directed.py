"""What Bayesian networks, conditional or not, have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

import networkx as nx

from pgmjax.analysis.canonical import labels_in, separated, spurious_edges
from pgmjax.analysis.error_bars import error_bars
from pgmjax.core.aliases import (
    Assignment,
    Data,
    Frozen,
    NameOrNames,
    PseudoCounts,
    RowWeights,
    StateLabels,
    TableLike,
)
from pgmjax.core.arrays import is_spread
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import EvidenceError, ModelError, listing, suggestion
from pgmjax.core.names import Name, Names
from pgmjax.factors.compact.base import CompactCPD
from pgmjax.factors.compact.clause import Clause
from pgmjax.factors.compact.contexts import Rule, pooled_rules
from pgmjax.factors.cpd import CPD
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.graph import is_d_separated
from pgmjax.graph.graphs import Edge, new_graph
from pgmjax.learning.directed import Counted, NetworkProblem
from pgmjax.learning.rows import Expected, Rows, of_tables, own_rows_of, rows_of
from pgmjax.learning.settings import Fit, FitSettings, Settings, with_settings
from pgmjax.models import editing
from pgmjax.models.contents import DiscreteContents, FactorModel, product_from
from pgmjax.models.hybrid import HybridContents
from pgmjax.models.model import listed

if TYPE_CHECKING:
    import pandas as pd


class DirectedModel(FactorModel):
    """A product of CPDs whose parents form no cycle: one for each variable that is not an input."""

    _KINDS: ClassVar[tuple[type, ...]] = TableCPD, CompactCPD

    def _connect(
        self, cpds: Iterable[Any], inputs: Names, states: Mapping[Name, Any], variables: Names | None = None
    ) -> None:
        cpds = listed(cpds, self._KINDS, type(self).__name__)
        parents: dict[Name, tuple[Name, ...]] = dict.fromkeys(inputs, ())
        if len(parents) < len(inputs):
            raise ModelError(f"the inputs ({listing(inputs)}) name a variable twice")
        for cpd in cpds:
            if isinstance(cpd, Clause):
                raise ModelError(f"{cpd.title()} is a factor for a MarkovNetwork, and not a CPD")
            if cpd.child in parents:
                fault = "is an input, and so has no CPD" if cpd.child in inputs else "has two CPDs"
                raise ModelError(f"{cpd.child} {fault}")
            parents[cpd.child] = cpd.parents
        for place, names in [
            *[(f"a parent of {child}", names) for child, names in parents.items()],
            ("in states=", states),
        ]:
            for name in names:
                if name not in parents:
                    raise ModelError(f"{name!r} is {place}, but has no CPD.{suggestion(name, parents)}")
        try:
            TopologicalSorter(parents).prepare()
        except CycleError as error:
            raise ModelError(f"the parents form a cycle: {' -> '.join(map(str, error.args[1]))}") from None
        if unused := set(inputs).difference(states, *parents.values()):
            raise ModelError(f"{listing(unused)}: an input that is no CPD's parent needs states=")
        order = [*inputs, *(variables or (states if len(states) == len(parents) else parents))]
        if any(cpd.continuous for cpd in cpds):
            self._hold(HybridContents.of(cpds, states, order))
        else:
            self._hold(DiscreteContents.of(product_from(cpds, states, order, directed=True)))

    @property
    def graph(self) -> nx.DiGraph:
        """A new networkx graph of the DAG, with an edge from each parent to its child."""
        arcs = ((parent, child) for *parents, child in self._contents.scopes for parent in parents)
        return new_graph(self.variables, arcs, directed=True)

    @property
    def parameter_count(self) -> int:
        """How many of the CPDs' parameters are free."""
        return self._parameter_count(self.cpds)

    def _parameter_count(self, children: Iterable[Name]) -> int:
        if isinstance(self._contents, HybridContents):
            return self._contents.parameter_count(children)
        return sum(self.cpd(child).parameter_count for child in children)

    def cpd(self, variable: Name) -> Any:
        """The conditional probability distribution of one variable.

        Args:
            variable: The child of the CPD.

        Returns:
            The CPD, of the class that it was given as, and with the model's labels.
        """
        if isinstance(self._contents, HybridContents):
            return self._contents.cpd(variable)
        if (factor := self._product.structure.owners.get(self.states.number(variable))) is None:
            raise EvidenceError(f"{variable} is an input, and so has no CPD")
        return self.factors[factor]

    @property
    def cpds(self) -> Mapping[Any, Any]:
        """A read-only mapping from each child to its CPD, in the order given. To change one, use `replace`."""
        return editing.CPDs({cpd.scope[-1]: cpd for cpd in self.factors})

    def replace(self, *cpds: CPD, states: StateLabels | None = None) -> Self:
        """Put in CPDs, each in the place of its child's old one, or as a new variable.

        A CPD brings its parents with it, so this is also how an arc is added, removed or reversed. The whole
        edit is checked at once: to reverse an arc, give the new CPDs of both its ends in one call.

        Args:
            *cpds: The CPDs, of any kind.
            states: The labels of new variables. It may also give a variable other states, if its CPD and those of
                its children are all replaced.

        Returns:
            A new network of the same class. New variables come last.

        Raises:
            ModelError: The edit makes a cycle, a parent has no CPD, or a CPD does not fit its variables' states.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> slip = pj.TableCPD("slip", ["grass"], [[1, 0], [0.7, 0.3]])
            >>> bn.replace(slip, states={"slip": ["no", "yes"]}).variables
            ['rain', 'grass', 'slip']
        """
        return self._edited(editing.replace(self, cpds, {} if states is None else states))

    def replace_row(self, variable: Name, parents: Assignment, row: TableLike) -> Self:
        """Change a variable's distribution for one joint state of its parents.

        A compact CPD, or a discrete one of your own, becomes a `TableCPD`, since its rows share their parameters.

        Args:
            variable: The child of the CPD.
            parents: A label for each discrete parent. A set of labels changes the row of each.
            row: The probability of each state, in order or as a dict by label, in which a state that is left out
                has probability 0. For a `LinearGaussian` or a `FamilyCPD`, a dict of the parameters to change,
                such as `{"intercept": 2.5, "std": 1}`.

        Returns:
            A new network of the same class.

        Raises:
            ModelError: The row is not a distribution, or the CPD has no rows, as a `ThresholdCPD` has none.
            EvidenceError: A parent or a label is unknown or left out.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> bn.replace_row("grass", {"rain": "yes"}, {"dry": 0.05, "wet": 0.95}).cpd("grass").values
            array([[0.9 , 0.1 ],
                   [0.05, 0.95]])
        """
        return self.replace(editing.with_row(self.cpd(variable), self.states, parents, row))

    def without(self, variables: NameOrNames) -> Self:
        """Remove variables that have no children, other than among themselves.

        The distribution of the others does not change.

        Args:
            variables: One name or a list of them.

        Returns:
            A new network of the same class.

        Raises:
            ModelError: A variable is the parent of one that stays.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> bn.without("grass").variables
            ['rain']
        """
        return self._edited(editing.without(self, variables))

    def rename(self, names: Mapping[Any, Name] | None = None, *, states: StateLabels | None = None) -> Self:
        """Give variables new names, or their states new labels. No number changes.

        All changes are made at once, so two names, or two labels, can be swapped.

        Args:
            names: A dict from old names to new ones.
            states: A dict from variables, by their new names, to their new labels: either a dict from old labels
                to new ones, or a list of them all in order.

        Returns:
            A new network of the same class.

        Raises:
            ModelError: Two variables, or two states of one, would be called the same.
            EvidenceError: An old name or label is unknown.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> bn.rename({"grass": "lawn"}, states={"lawn": {"wet": "soaked"}}).states
            {'rain': ('no', 'yes'), 'lawn': ('dry', 'soaked')}
        """
        return self._edited(editing.rename(self, *[{} if each is None else each for each in (names, states)]))

    def _edited(self, parts: editing.Parts) -> Self:
        """A model of this class with other contents. A subclass's constructor may take anything, so it is not run."""
        # Properties that were cached, and the record of having come from JAX, are not true of the new contents.
        cached = [name for name in vars(self) if hasattr(getattr(type(self), name, None), "__get__")]
        model = self._of(**{name: own for name, own in vars(self).items() if name not in (*cached, "_x64")})
        inputs = [parts.names.get(name, name) for name in self._inputs]
        kept = Names([name for name in inputs if name in parts.variables])
        model._connect(parts.cpds, kept, parts.states, parts.variables)
        return model

    @documented
    @with_settings()
    def fit(
        self,
        data: Data,
        *,
        hidden: NameOrNames = (),
        weights: RowWeights | None = None,
        frozen: Frozen = (),
        pseudo_counts: PseudoCounts = 0.0,
        **settings: Unpack[FitSettings],
    ) -> Fit[Self]:
        """Fit the CPDs to data: by counting if the rows are complete, and otherwise by EM.

        Fitting starts from this model's own parameters, and a probability of 0 stays 0. Compact CPDs are fitted by
        their gradient. It cannot run under `jit` or `grad`: there, differentiate `log_prob`.

        Args:
            frozen: The children of the CPDs to leave alone. Or a dict from a child to a mask of its table, or to the
                names of some of its parameters.

        Returns:
            A `Fit`, whose `.model` is a new model of the same kind.

        Raises:
            ImpossibleEvidence: The model's zeros rule out one of the rows.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> days = pd.DataFrame({"rain": ["no", "no", "no", "yes"], "grass": ["dry", "dry", "wet", "wet"]})
            >>> bn.fit(days, pseudo_counts=1).model.cpd("grass").values.round(2)
            array([[0.6 , 0.4 ],
                   [0.33, 0.67]])
        """
        checked = Settings(**settings)
        own = is_spread(getattr(data, "codes", None)) and all(f.as_table() is f for f in self.cpds.values())
        read: Callable[..., Rows] = own_rows_of if own else rows_of
        rows = read(self, data, hidden, weights)
        # The CPDs of a ground network share blocks. Here each is fitted on its own.
        untied = self._with_cpds(self.factors)
        return NetworkProblem(untied, self._with_cpds, rows, frozen, pseudo_counts, checked).fit()

    def _error_bars(self, counted: Counted, variable: Name, given: Any, level: float) -> "pd.DataFrame":
        return error_bars(self, counted, variable, self._evidence(given), level)

    @abstractmethod
    def _with_cpds(self, cpds: Iterable[Any]) -> "DirectedModel":
        """A model like this one, with other numbers."""

    def _expected(self, rows: Rows, children: Iterable[Name]) -> Expected:
        """The E-step, for the CPDs of these children at least."""
        if isinstance(self._contents, HybridContents):
            return self._contents.expected(rows, children)
        return of_tables(self._product, self._evidence(rows.cases, None), rows)

    def rules(self, context: Assignment | None = None) -> list[Rule]:
        """All the CPDs of a discrete network as rules, each an `assignment` of labels with a `probability`.

        A joint state's probability is the product of the rules that agree with it. Equal rules each count, and so
        does one with nothing left to assign.

        Args:
            context: A dict of labels. Rules that contradict it are dropped, and its variables leave the others.

        Returns:
            A list of the rules.
        """
        self._check_discrete()
        return pooled_rules(self.cpds.values(), labels_in(self.states, {} if context is None else context))

    def separated(
        self,
        x: NameOrNames,
        y: NameOrNames,
        given: NameOrNames = (),
        *,
        context: Assignment | None = None,
        deterministic: bool = False,
    ) -> bool:
        """Whether two sets of variables are d-separated, so that they are independent whatever the numbers.

        Args:
            x: One name or a list of them.
            y: Another name or list.
            given: The variables that are observed.
            context: A dict of labels, for context-specific independence. Its variables are observed too, and the
                edges that it makes spurious are left out.
            deterministic: Whether a variable that is a function of its parents counts as known once they are.

        Returns:
            True if they are separated, which proves independence. False does not prove dependence.

        Example:
            >>> a, b = pj.TableCPD("a", [], [0.5, 0.5]), pj.TableCPD("b", [], [0.5, 0.5])
            >>> bn = pj.BayesianNetwork([a, b, pj.NoisyOr("c", ["a", "b"], [0.9, 0.8])])
            >>> bn.separated("a", "b"), bn.separated("a", "b", "c")
            (True, False)
        """
        if self.continuous and context is None and not deterministic:
            return is_d_separated(self.graph, x, y, () if given is None else given)
        self._check_discrete()
        return separated(self, x, y, given, context, deterministic)

    def spurious_edges(self, context: Assignment | None = None) -> list[Edge]:
        """The edges of a discrete network whose child's CPD does not vary with their parent.

        Args:
            context: A dict of labels. Only the rows that agree with it are compared.

        Returns:
            A list of (parent, child) pairs.
        """
        self._check_discrete()
        return spurious_edges(self, context)
