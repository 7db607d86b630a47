"""What every model has: variables, factors and the verbs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pgmjax.analysis import explanation, information
from pgmjax.analysis.clique_trees import CliqueTree, calibrate
from pgmjax.analysis.sensitivity import SensitivityFunction, sensitivity, sensitivity_function
from pgmjax.analysis.steepness import Source
from pgmjax.core.aliases import (
    Assignment,
    Given,
    Likelihood,
    NameOrNames,
    Seed,
)
from pgmjax.core.arrays import Array, is_dict_like, is_traced
from pgmjax.core.cases import Cases
from pgmjax.core.docstrings import documented
from pgmjax.core.encoding import encode, encode_mixed
from pgmjax.core.errors import EvidenceError, ModelError, counted, listing
from pgmjax.core.labels import Domain, Label, stateless
from pgmjax.core.module import Module
from pgmjax.core.names import Name, Names, as_names
from pgmjax.factors.compact.base import CompactCPD
from pgmjax.factors.compact.labelled import Kind
from pgmjax.factors.tables.factor import Table
from pgmjax.graph import markov_blanket, moralize
from pgmjax.inference import engine
from pgmjax.inference.engine import Engine
from pgmjax.inference.evidence import Evidence, Variables
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.inference.product import Product
from pgmjax.inference.results import Marginals, MostProbable

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd


_ONE_CASE = {
    "given": """One case: a dict or Series from variables to their labels, to sets of labels, or to numbers.
        Each variable that is given, here or in a likelihood, is one finding.""",
    "likelihood": "Soft evidence: a dict from each variable to a weight for each of its states.",
}
_COMPARED = {
    "other": "Another model, which may be of any kind and structure.",
    "variables": """The variables to compare the two on. Any others are summed out. By default, all of this
        model's.""",
}


class Analysed(Module, ABC):
    """The analyses that every model has: sensitivity, entropy and divergence.

    Each takes evidence as the other verbs do, and measures the posterior. Information is in nats.
    """

    @property
    @abstractmethod
    def _product(self) -> Product:
        """The model as discrete factors. One that has continuous variables refuses."""

    @property
    @abstractmethod
    def variables(self) -> Names:
        """The names of the variables, discrete and continuous."""

    @abstractmethod
    def _evidence(self, given: Any, likelihood: Any = None, log_likelihood: Any = None) -> Evidence: ...

    @documented
    def sensitivity(
        self,
        target: Assignment,
        given: Given | None = None,
        *,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> "pd.DataFrame":
        """The derivative of P(target | given) with respect to every parameter of a discrete Bayesian network.

        As one probability moves, the rest of its row is rescaled in proportion. All the derivatives come from one
        backward pass. It cannot run under `jit` or `grad`.

        Args:
            target: The event, as a dict from one or more variables to their labels.

        Returns:
            A DataFrame with a row for each parameter, the greatest derivative in size first. Its columns are
            `variable`, `state`, `parents`, `value` and `derivative`, and `parameter` where a compact CPD has named
            ones. For many cases, `table.loc[case]` is one case's table.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> table = bn.sensitivity({"rain": "yes"}, {"grass": "wet"})
            >>> table[table.state == "wet"].round(3).reset_index(drop=True)
              variable state          parents  value  derivative
            0    grass   wet   {'rain': 'no'}    0.1      -2.222
            1    grass   wet  {'rain': 'yes'}    0.8       0.278
        """
        return sensitivity(self._product, self._evidence(given, likelihood, log_likelihood), target)

    @documented
    def sensitivity_function(
        self,
        target: Assignment,
        given: Given | None = None,
        *,
        variable: Name,
        state: Label | None = None,
        parents: Assignment | None = None,
        parameter: str | None = None,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> SensitivityFunction:
        """P(target | given) as a function of one probability in a discrete Bayesian network.

        Name the probability as the table of `sensitivity` does: by `variable`, `state` and `parents`, or by
        `variable` and `parameter`.

        Args:
            target: The event, as a dict from one or more variables to their labels.
            variable: The child of the CPD that holds the probability.
            state: The child's label.
            parents: The row of the CPD, as a dict from each parent to its label.
            parameter: The name of a compact CPD's parameter, such as `"probs[0]"`.

        Returns:
            A `SensitivityFunction`, which you call with a new value of the probability.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> f = bn.sensitivity_function({"rain": "yes"}, {"grass": "wet"}, variable="rain", state="yes")
            >>> round(f(0.5), 3)
            0.889
        """
        entry = variable, state, parents, parameter
        return sensitivity_function(
            self._product, self._evidence(given, likelihood, log_likelihood), target, *entry
        )

    @documented
    def entropy(
        self,
        variables: NameOrNames | None = None,
        given: Given | None = None,
        *,
        conditional_on: NameOrNames = (),
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> Array:
        """The joint entropy of some variables under the posterior. No joint table is made.

        For continuous variables it is the differential entropy.

        Args:
            variables: One name or a list of them. By default, all the variables.
            conditional_on: Variables whose states are averaged over, which gives the conditional entropy.

        Returns:
            The entropy in nats: a float, or an array with one for each of many cases.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> round(bn.entropy("rain"), 3), round(bn.entropy("rain", conditional_on="grass"), 3)
            (0.5, 0.309)
        """
        x, z = self._apart([] if variables is None else variables, conditional_on)
        every = self.variables if variables is None else x + z
        return self._entropies([(1, every), (-1, z)], given, likelihood, log_likelihood)

    @documented
    def mutual_information(
        self,
        x: NameOrNames,
        y: NameOrNames,
        given: Given | None = None,
        *,
        conditional_on: NameOrNames = (),
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> Array:
        """The mutual information of two sets of variables under the posterior.

        Args:
            x: One name or a list of them.
            y: Another name or list, which shares no variable with `x`.
            conditional_on: Further variables, whose states are averaged over.

        Returns:
            The mutual information in nats: a float, or an array with one for each of many cases.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> round(bn.mutual_information("rain", "grass"), 3)
            0.191
        """
        x, y, z = self._apart(x, y, conditional_on)
        signed = [(-1, x + y + z), (1, x + z), (1, y + z), (-1, z)]
        return self._entropies(signed, given, likelihood, log_likelihood)

    @documented(_COMPARED)
    def kl(
        self,
        other: "Analysed",
        given: Given | None = None,
        *,
        variables: NameOrNames | None = None,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> Array:
        """The Kullback-Leibler divergence KL(self ‖ other). With evidence, it is that of the two posteriors.

        Returns:
            The divergence in nats, for each case. It is infinite if `other` rules out a state that this model allows.

        Example:
            >>> fair = pj.MarkovNetwork([pj.Factor("coin", [1, 1])])
            >>> round(fair.kl(pj.MarkovNetwork([pj.Factor("coin", [1, 3])])), 3)
            0.144
        """
        return self._kl(other, self._shared(other, variables), False, given, likelihood, log_likelihood)

    @documented(_COMPARED)
    def cross_entropy(
        self,
        other: "Analysed",
        given: Given | None = None,
        *,
        variables: NameOrNames | None = None,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> Array:
        """The mean of -ln Q under P, where P is this model's posterior and Q is the other's.

        Returns:
            `entropy` plus `kl`, in nats, for each case.
        """
        return self._kl(other, self._shared(other, variables), True, given, likelihood, log_likelihood)

    @documented(_COMPARED)
    def distance(
        self,
        other: "Analysed",
        given: Given | None = None,
        *,
        variables: NameOrNames | None = None,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> Array:
        """The Chan-Darwiche distance between two discrete models: ln max(Q/P) - ln min(Q/P) over joint states.

        No conditional odds differ between the two by a factor of more than its exponential.

        Returns:
            The distance, for each case. It is infinite if either model rules out a state that the other allows.
        """
        names, evidence = self._shared(other, variables), (given, likelihood, log_likelihood)
        return information.distance(self._source(Analysed._beside, evidence, other), names)

    def _source(self, read: Callable[..., tuple[Any, ...]], given: tuple[Any, ...], *others: Any) -> Source:
        """What `read(model, *others, *given)` gives. `given` is the arguments of `_evidence`."""
        models: list[Any] = [self, *others]
        hard, soft, logs = given
        weights = list(soft.values()) if isinstance(soft, Mapping) else []
        kinds = {kind for model in filter(is_traced, models) for _, kind in model._leaf_kinds()}
        if kinds <= {"real"} and not is_traced(weights):
            return Source(read, *models, *given, may_be_zero=False)

        def inputs(models: list[Any], weights: list[Any]) -> tuple[Any, ...]:
            return read(*models, hard, dict(zip(soft, weights)) if weights else soft, logs)

        return Source(inputs, models, weights, may_be_zero=True)

    def _entropies(self, signed: information.Signed, *given: Any) -> Array:
        source = self._source(
            lambda model, *given: (model._product, model._evidence(*given).levelled()), given
        )
        return information.entropies(source, signed)

    def _kl(self, other: Any, names: Names, cross: bool, *given: Any) -> Array:
        """The KL, or the `cross`-entropy."""
        return information.kl(
            self._source(lambda own, *given: own._beside(other, *given), given), names, cross
        )

    def _beside(self, other: Any, *given: Any) -> tuple[Product, Product, Evidence]:
        mine, theirs, evidence = self._product, other._product, self._evidence(*given)
        # The other model may insist on some variables, as a conditional network does on its inputs.
        known = [name for name in mine.domain.subset(evidence.hard) if name in other.states]
        other._evidence({name: other.states[name][0] for name in known})
        return mine, theirs, evidence.levelled()

    def _shared(self, other: Any, variables: Any) -> Names:
        if not isinstance(other, Analysed):
            raise ModelError(f"a model is compared with another model, not with a {type(other).__name__}")
        return self.variables if variables is None else self._apart(variables)[0]

    def _apart(self, *sets: Any) -> list[Names]:
        """Sets of this model's variables, none of which may be in two."""
        every, found, seen = stateless(self.variables), [], set[Name]()
        for names in sets:
            found.append(every.subset(every.numbered(as_names(() if names is None else names))).names)
            if shared := seen.intersection(found[-1]):
                raise EvidenceError(f"the sets of variables must not overlap, but share {listing(shared)}")
            seen.update(found[-1])
        return found


class Queryable(Module, ABC):
    """Variables, and the verbs that an engine answers about them."""

    _variables: Variables

    @property
    @abstractmethod
    def _engine(self) -> Engine:
        """What answers its questions."""

    @property
    def variables(self) -> Names:
        """The names of the variables, discrete and continuous."""
        return self._variables.names

    @property
    def states(self) -> Domain:
        """A mapping from each discrete variable to its labels, in table order."""
        return self._variables.discrete

    @property
    def continuous(self) -> Names:
        """The names of the continuous variables."""
        return self._variables.continuous.names

    def _evidence(self, given: Any, likelihood: Any = None, log_likelihood: Any = None) -> Evidence:
        return self._variables.given(given, likelihood, log_likelihood)

    @documented
    def log_partition(
        self,
        given: Given | None = None,
        *,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> Array:
        """ln Z: the logarithm of the product of the factors, summed over all states that agree with the evidence.

        Continuous variables are integrated out. A Bayesian network has Z = 1, so there this equals `log_prob`.
        It can be differentiated by the model's parameters with `jax.grad`.

        Returns:
            A float, or an array with one for each of many cases. It is `-inf` for impossible evidence.

        Raises:
            TooLarge: The exact answer is out of reach. `plan` shows the cost, and `pj.approximate` has estimates.

        Example:
            >>> mn = pj.MarkovNetwork([pj.Factor(["A", "B"], [[3, 1], [1, 3]])])
            >>> np.exp([mn.log_partition(), mn.log_partition({"A": 0})]).round(3)
            array([8., 4.])
        """
        return engine.total(self._engine, self._evidence(given, likelihood, log_likelihood), normalised=False)

    @documented
    def log_prob(
        self,
        given: Given | None = None,
        *,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> Array:
        """ln P(given): the log-probability of the evidence, with every other variable summed out.

        If the evidence has continuous values, it is a log-density. It can be differentiated by the model's
        parameters, and by soft evidence, with `jax.grad`.

        Returns:
            A float, or an array with one for each of many cases. It is `-inf` for impossible evidence.

        Raises:
            EvidenceError: The evidence has a variable or a label that the model does not.
            TooLarge: The exact answer is out of reach. `plan` shows the cost, and `pj.approximate` has estimates.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> round(bn.log_prob({"grass": "wet"}), 3)
            -1.427
            >>> days = pd.DataFrame({"rain": ["yes", "no", None], "grass": ["wet", "wet", "dry"]})
            >>> np.exp(bn.log_prob(days)).round(3)
            array([0.16, 0.08, 0.76])
        """
        return engine.total(self._engine, self._evidence(given, likelihood, log_likelihood), normalised=True)

    @documented
    def query(
        self,
        variables: NameOrNames,
        given: Given | None = None,
        *,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> Any:
        """The joint posterior of some variables, given the evidence.

        For the posterior of each of many variables, `marginals` is far cheaper.

        Args:
            variables: One name or a list of them. The result's axes are in this order.

        Returns:
            A `Factor` for discrete variables. With continuous ones it is a `Gaussian`, or a `Mixture` if discrete
            variables are left in it. Among many cases, an impossible one has NaN, and there is a warning.

        Raises:
            ImpossibleEvidence: One case was given, and it has probability zero.
            TooLarge: The exact answer is out of reach. `plan` shows the cost, and `pj.approximate` has estimates.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> round(bn.query("rain", {"grass": "wet"})["yes"], 3)
            0.667
            >>> bn.query("rain", likelihood={"grass": {"dry": 0.3, "wet": 0.7}}).values.round(3)
            array([0.687, 0.313])
        """
        asked = self._variables.asked(variables if self.continuous else as_names(variables))
        return engine.query(self._engine, self._evidence(given, likelihood, log_likelihood), asked)

    @documented
    def marginals(
        self,
        given: Given | None = None,
        *,
        variables: NameOrNames | None = None,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> Marginals:
        """The posterior of each variable on its own, observed ones included, all from one pass.

        Args:
            variables: One name or a list of them. By default, all the variables.

        Returns:
            `Marginals`, which maps each name to its posterior. Among many cases, an impossible one has NaN, and
            there is a warning.

        Raises:
            ImpossibleEvidence: One case was given, and it has probability zero.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> bn.marginals({"rain": "yes"})
            <Marginals of 2 variables
              rain: no 0, yes 1
              grass: dry 0.2, wet 0.8>
        """
        asked = self._variables.asked(variables)
        return engine.marginals(self._engine, self._evidence(given, likelihood, log_likelihood), asked)

    @documented
    def most_probable(
        self,
        given: Given | None = None,
        *,
        variables: NameOrNames | None = None,
        k: int | None = None,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> MostProbable:
        """The most probable joint state, given the evidence: the MPE, or with `variables` the marginal MAP.

        Args:
            variables: The variables to maximise over, once the rest are summed out. That can cost far more than
                the default, which is to maximise over them all.
            k: Find the k best states, best first. `log_prob` is then (..., k), and `cases.codes` is
                (..., k, variables). Past the last possible state they are `-inf` and -1.

        Returns:
            A `MostProbable`, with the labels in `.assignment` and ln P(that state | given) in `.log_prob`.

        Raises:
            ImpossibleEvidence: One case was given, and it has probability zero.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> bn.most_probable({"grass": "wet"}).assignment
            {'rain': 'yes', 'grass': 'wet'}
            >>> np.exp(bn.most_probable({"grass": "wet"}, k=3).log_prob).round(3)
            array([0.667, 0.333, 0.   ])
        """
        asked = self._variables.asked(variables)
        return engine.most_probable(self._engine, self._evidence(given, likelihood, log_likelihood), asked, k)

    @documented
    def sample(
        self,
        n: int,
        given: Given | None = None,
        *,
        seed: Seed,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> Cases:
        """Exact, independent draws of all the variables from the posterior.

        Args:
            n: How many draws to make, for each case.

        Returns:
            `Cases` whose `codes` are (n, variables), or (rows, n, variables) for many cases. `.to_pandas()` gives
            the labels.

        Raises:
            ImpossibleEvidence: One case was given, and it has probability zero.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> draws = bn.sample(10_000, {"grass": "wet"}, seed=0).to_pandas()
            >>> print(f"{(draws['rain'] == 'yes').mean():.1f}")
            0.7
        """
        return engine.sample(self._engine, self._evidence(given, likelihood, log_likelihood), n, seed)

    @documented
    def plan(
        self,
        given: Given | None = None,
        *,
        variables: NameOrNames | None = None,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> PlanSummary:
        """What `log_partition` would cost, or `query` if there are variables. Nothing is run.

        Args:
            variables: The variables of the query: one name or a list of them.

        Returns:
            A `PlanSummary` of the work, the peak memory and whether the question is within reach.

        Example:
            >>> plan = pj.IsingGrid(np.zeros((4, 4)), 0.3).plan()
            >>> plan.feasible
            True
        """
        asked = self._variables.asked(() if variables is None else variables)
        return self._engine.plan(self._evidence(given, likelihood, log_likelihood), asked)

    def encode(
        self,
        frame: "pd.DataFrame",
        *,
        ignore: NameOrNames = (),
        gaps: NameOrNames = (),
        complete: bool | NameOrNames | None = None,
    ) -> Cases:
        """Turn a DataFrame of labels into `Cases`, which can be asked about many times and can pass through `jit`.

        Args:
            frame: A column for each observed variable, and a row for each case.
            ignore: Columns to leave out. Any other column that is not a variable is an error.
            gaps: Columns whose gaps are real, and not a state such as `None` that `pandas.read_csv` took for one.
            complete: The columns that have no gaps: True for all, False for none, or their names. With it, frames
                of one shape share one compilation, wherever their gaps are. By default the data decide.

        Returns:
            `Cases`, with each label as its position in `.codes` and the continuous columns in `.values`.

        Raises:
            EvidenceError: A column or a label is unknown. The message names its place.

        Example:
            >>> rain = pj.TableCPD("rain", [], {"no": 0.8, "yes": 0.2})
            >>> grass = pj.TableCPD("grass", ["rain"], [{"dry": 0.9, "wet": 0.1}, {"dry": 0.2, "wet": 0.8}])
            >>> bn = pj.BayesianNetwork([rain, grass])
            >>> bn.encode(pd.DataFrame({"grass": ["wet", "dry", None]})).codes.tolist()
            [[1], [0], [-1]]
        """
        if self.continuous:
            cases = encode_mixed(self.states, self._variables.continuous, frame, ignore, gaps)
        else:
            cases = encode(self.states, frame, ignore, gaps)
        return cases._promising(complete)


class Model(Queryable, Analysed):
    """The base of every model with a fixed set of variables: an immutable product of factors.

    A model is a JAX pytree whose leaves are its parameters, so it passes through `jit`, `grad` and `vmap`.
    Every model answers the same verbs, exactly:

    - `log_prob` and `log_partition`, for the probability of the evidence and for ln Z;
    - `query` and `marginals`, for posteriors;
    - `most_probable` and `sample`, for joint states;
    - `plan`, for the cost of a question before it is run.

    In each, `given` is one case (a dict of labels) or many (a DataFrame or `Cases`), in which a gap is summed out.
    With many cases, every result gains a leading axis of rows. Outside a JAX transformation, results are floats and
    NumPy arrays. Logarithms are natural.
    """

    @property
    @abstractmethod
    def factors(self) -> Sequence[Any]:
        """The factors in the order given, with those of a block one by one."""

    @property
    @abstractmethod
    def graph(self) -> "nx.Graph":
        """A new networkx graph of the model."""

    def __repr__(self) -> str:
        variables, factors = counted(len(self.variables), "variable"), counted(len(self.factors), "factor")
        return f"<{type(self).__name__}: {variables}, {factors}>"

    @property
    def _tables(self) -> Product | None:
        """The product, if it is nothing but tables that stand for themselves, as fitting by counts needs."""
        if self.continuous:
            return None
        product = self._product
        return None if product.compact or product.structure.owners else product

    @property
    def _is_batch(self) -> bool:
        """Whether this is several models, one for each row of the evidence."""
        return False

    @property
    def _inputs(self) -> Names:
        """The variables that every question must give."""
        return Names()

    def _check_discrete(self) -> None:
        if self.continuous:
            raise ModelError(
                f"this is for discrete models only, and these are continuous: {listing(self.continuous)}"
            )

    @documented(_ONE_CASE)
    def influence(
        self,
        target: Name | Mapping[Any, Any],
        given: Assignment | None = None,
        *,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> "pd.DataFrame":
        """Which findings moved a posterior: how far it changes when each is left out, the greatest first.

        Findings that back each other up each change it little. The column `alone` shows what they do by themselves.

        Args:
            target: One variable with the label to follow, as in `{"flu": "yes"}`, or with a set of labels. For a
                variable's name alone, each finding is shown with the state that it moves most; or with the mean,
                if the variable is continuous.

        Returns:
            A DataFrame with a row for each finding. It has the `variable` and the `finding`; the target's `state`;
            its `posterior` given all findings, `without` this one, and given this one `alone`; its `prior`; the
            `change`, which is `posterior - without`; and the `weight` of evidence, which is that in log-odds.

        Raises:
            ImpossibleEvidence: The case has probability zero. `conflicts` shows why.

        Example:
            >>> flu = pj.TableCPD("flu", [], [0.9, 0.1])
            >>> fever = pj.TableCPD("fever", ["flu"], [[0.95, 0.05], [0.1, 0.9]])
            >>> cough = pj.TableCPD("cough", ["flu"], [[0.7, 0.3], [0.2, 0.8]])
            >>> bn = pj.BayesianNetwork([flu, fever, cough])
            >>> bn.influence({"flu": 1}, {"fever": 1, "cough": 0})[["variable", "without", "change"]].round(2)
              variable  without  change
            0    fever     0.03    0.33
            1    cough     0.67   -0.30
        """
        return explanation.influence(self, self._evidence(given, likelihood, log_likelihood), target)

    @documented(_ONE_CASE)
    def conflicts(
        self,
        given: Assignment | None = None,
        *,
        pairs: bool = False,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> "pd.DataFrame":
        """Which findings conflict: how much less likely the other findings make each one, the worst first.

        The measure is ln P(finding) - ln P(finding | the rest). It is positive where the rest speak against the
        finding, which points to a mistake or a rare case. In an impossible case it is infinite for each finding
        whose removal would make the case possible, and NaN for the others.

        Args:
            pairs: Whether to compare every two findings, in place of each with all the rest.

        Returns:
            A DataFrame with a row for each finding: the `variable`, the `finding`, its `prior` probability, its
            probability `given_rest`, and the `conflict`. For `pairs` it has a row for each pair, with
            `other_variable` and `other_finding`, and `given_other` in place of `given_rest`. For a continuous
            variable the probabilities are densities.

        Example:
            >>> flu = pj.TableCPD("flu", [], [0.9, 0.1])
            >>> fever = pj.TableCPD("fever", ["flu"], [[0.95, 0.05], [0.1, 0.9]])
            >>> cough = pj.TableCPD("cough", ["flu"], [[0.7, 0.3], [0.2, 0.8]])
            >>> bn = pj.BayesianNetwork([flu, fever, cough])
            >>> bn.conflicts({"fever": 1, "cough": 0}, pairs=True)[["variable", "other_variable", "conflict"]].round(2)
              variable other_variable  conflict
            0    fever          cough      0.57
        """
        return explanation.conflicts(self, self._evidence(given, likelihood, log_likelihood), pairs)

    @documented(_ONE_CASE)
    def next_tests(
        self,
        target: Name,
        given: Assignment | None = None,
        *,
        among: NameOrNames | None = None,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> "pd.DataFrame":
        """Which variable to observe next: the mutual information of each with a target, the greatest first.

        Args:
            target: The variable that is to be found out.
            among: The variables that could be observed. By default, all. Any that is known already is left out.

        Returns:
            A DataFrame with a row for each `variable`. Its `information` is the expected fall in the target's
            entropy, in nats. Its `share` is that as a part of the entropy; or for a Gaussian target, the part of
            the variance that would go.

        Raises:
            EvidenceError: The information has no closed form. It has one between discrete variables, and between
                Gaussian ones once every discrete variable is given.

        Example:
            >>> flu = pj.TableCPD("flu", [], [0.9, 0.1])
            >>> fever = pj.TableCPD("fever", ["flu"], [[0.95, 0.05], [0.1, 0.9]])
            >>> cough = pj.TableCPD("cough", ["flu"], [[0.7, 0.3], [0.2, 0.8]])
            >>> bn = pj.BayesianNetwork([flu, fever, cough])
            >>> bn.next_tests("flu").round(2)
              variable  information  share
            0    fever         0.18   0.57
            1    cough         0.05   0.15
        """
        return explanation.next_tests(self, self._evidence(given, likelihood, log_likelihood), target, among)

    def independent(self, x: NameOrNames, y: NameOrNames, given: NameOrNames | Assignment = ()) -> Array:
        """Whether the model's numbers make two sets of variables independent. `separated` asks the graph instead.

        Discrete probabilities are compared to a relative 1e-10, over the joint table of all three sets.

        Args:
            x: One name or a list of them.
            y: Another name or list, which shares no variable with `x` or `given`.
            given: The variables to condition on; or a dict of their labels, for independence in that one context.

        Returns:
            A bool, or under a JAX transformation a Boolean array.

        Example:
            >>> mn = pj.MarkovNetwork([pj.Factor(["A", "B"], [[1, 2], [3, 6]])])
            >>> mn.independent("A", "B"), mn.separated("A", "B")
            (True, False)
        """
        variables = self._variables
        labels = dict(given.items()) if is_dict_like(given) else None
        context = variables.given(labels)
        z = variables.fixed_in(context) if labels is not None else () if given is None else given
        x, y, z = (variables.asked(as_names(each)) for each in (x, y, z))
        if shared := {*x.names} & {*y.names} | {*x.names, *y.names} & {*z.names}:
            raise EvidenceError(f"x, y and given must not overlap, but share {listing(shared)}")
        # Numbers cannot show that mixtures are independent, but the graph may.
        if self.continuous and not context.sets and self.separated(x.names, y.names, z.names):
            return True
        return self._engine.independent(context, x, y, z)

    @abstractmethod
    def separated(self, x: NameOrNames, y: NameOrNames, given: NameOrNames = ()) -> bool:
        """Whether the graph makes two sets of variables independent, whatever the numbers.

        Args:
            x: One name or a list of them.
            y: Another name or list.
            given: The variables that are observed.

        Returns:
            True if they are separated, which proves independence. False does not prove dependence.
        """

    def markov_blanket(self, variables: NameOrNames) -> set[Any]:
        """The smallest set of variables that separates some variables from all the others in the graph.

        Args:
            variables: One name or a list of them.

        Returns:
            Their neighbours in an undirected graph, or their parents, children and children's parents in a DAG.
        """
        return markov_blanket(self.graph, variables)

    @documented
    def clique_tree(
        self,
        given: Given | None = None,
        *,
        elimination_order: NameOrNames | None = None,
        likelihood: Likelihood | None = None,
        log_likelihood: Likelihood | None = None,
    ) -> CliqueTree:
        """A calibrated clique tree (junction tree) of a discrete model.

        Args:
            elimination_order: The order in which the variables are eliminated to triangulate the graph.
                By default, weighted min-fill picks one.

        Returns:
            A `CliqueTree` with the posterior of each clique and separator.

        Raises:
            TooLarge: The tables would not fit in memory.
        """
        evidence = self._evidence(given, likelihood, log_likelihood)
        return calibrate(self._product, evidence, moralize(self.graph), elimination_order)

    @abstractmethod
    def _leaf_kinds(self) -> list[tuple[Name, Kind]]:
        """The name and kind of each leaf of this pytree, in order."""


def listed(factors: Any, kinds: tuple[type, ...], model: str) -> list[Any]:
    """A model's factors as a list, refusing any of another kind."""
    names = " or ".join(kind.__name__ for kind in kinds)
    if isinstance(factors, Table | CompactCPD | Mapping | str) or not (
        hasattr(factors, "__iter__") or hasattr(factors, "__getitem__")
    ):
        raise ModelError(
            f"a {model} is built from a list, each a {names}, not from a {type(factors).__name__}"
        )
    items = list(factors)
    for at, factor in enumerate(items):
        if not isinstance(factor, kinds):
            raise ModelError(f"item {at} of a {model} must be a {names}, not a {type(factor).__name__}")
    return items
