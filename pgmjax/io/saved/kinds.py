"""The schema: every kind of object that a file can hold, and what is refused.

Files outlive releases. No kind or key may be renamed, removed or given another meaning, so if a class or
an argument is renamed, its kind gets `parts` and `build` that translate.
"""

from datetime import date
from typing import Any

from pgmjax import families
from pgmjax.analysis.clique_trees import CliqueTree
from pgmjax.analysis.sensitivity import SensitivityFunction
from pgmjax.approximate.moment_matching import MomentMatching
from pgmjax.core.cases import Cases
from pgmjax.factors.compact.base import CompactCPD
from pgmjax.factors.compact.clause import Clause
from pgmjax.factors.compact.contexts import RuleCPD, TreeCPD
from pgmjax.factors.compact.deterministic import DeterministicCPD
from pgmjax.factors.compact.logistic import LogisticCPD, ThresholdCPD
from pgmjax.factors.compact.noisy import NoisyAnd, NoisyMax, NoisyOr
from pgmjax.factors.compact.symmetric import SymmetricCPD
from pgmjax.factors.composite import IndependentCPD, MixtureCPD
from pgmjax.factors.cpd import CPD, ContinuousCPD
from pgmjax.factors.custom.density import DensityCPD
from pgmjax.factors.custom.discrete import DiscreteCPD
from pgmjax.factors.gaussian.canonical import CanonicalFactor
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian
from pgmjax.factors.gaussian.mixture import Mixture
from pgmjax.factors.tables.block import FactorBlock
from pgmjax.factors.tables.factor import Factor
from pgmjax.factors.tables.features import Feature, Term
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.inference.results import Marginals, MostProbable
from pgmjax.io.saved import compact, fields, static, templates
from pgmjax.io.saved.fields import (
    FLAG,
    LABEL,
    LABELS,
    NUMBERS,
    STATES,
    TEXT,
    TEXTS,
    WHOLE,
    WHOLES,
    list_of,
    mapping,
    numbers_or,
    optional,
    part,
    record,
    row_of,
    shared,
)
from pgmjax.io.saved.schema import Field, Kind
from pgmjax.learning.settings import BDeu, Fit
from pgmjax.models.chain import Chain, chain
from pgmjax.models.chain_graph import ChainGraph
from pgmjax.models.conditional import ConditionalBayesianNetwork, EncapsulatedCPD
from pgmjax.models.crf import CRF
from pgmjax.models.grammar.pcfg import PCFG
from pgmjax.models.grammar.sentences import Parse
from pgmjax.models.linear_chain_crf import LinearChainCRF
from pgmjax.models.log_linear import IsingGrid, LogLinearModel, PottsGrid
from pgmjax.models.networks import GMRF, BayesianNetwork, MarkovNetwork
from pgmjax.models.relational.families import Related
from pgmjax.models.relational.given import Observations
from pgmjax.models.relational.logic.model import MarkovLogic
from pgmjax.models.relational.logic.world import Database
from pgmjax.models.relational.markov import RelationalMarkovNetwork, TemplateFactor
from pgmjax.models.relational.mixture import SkeletonMixture
from pgmjax.models.relational.plates.model import PlateModel
from pgmjax.models.relational.prm import PRM
from pgmjax.models.relational.skeleton import Attribute, Skeleton
from pgmjax.models.relational.template import MostProbableWorld, Posteriors, RelationalModel, WorldMarginals
from pgmjax.models.structure import LearnedGraph
from pgmjax.models.temporal.ctbn import CTBN
from pgmjax.models.temporal.dbn import DBN
from pgmjax.models.temporal.hmm import HMM
from pgmjax.models.temporal.lds import LDS, SwitchingLDS
from pgmjax.models.temporal.rates import ConditionalRates
from pgmjax.models.temporal.sequences import Belief, Beliefs, Path, Sequences
from pgmjax.models.temporal.template import Previous, previous


def _numbers(*needed: str, may: Any = ()) -> dict[str, Field]:
    return dict.fromkeys(needed, NUMBERS) | dict.fromkeys(may, optional(NUMBERS))


_TABLE = _numbers(may=("values", "log_values"))
_FAMILY = {"child": LABEL, "parents": LABELS}
_ON = {"on": optional(LABELS)}
_GATE = {**_numbers("probs", "leak"), **_ON}
_CONTEXTS = list_of(row_of(mapping(LABEL, LABEL), NUMBERS))
_DISCRETE_CPDS = list_of(part("discrete CPD", TableCPD, CompactCPD))
_CPDS = list_of(part("CPD", TableCPD, CompactCPD, ContinuousCPD))
_TEXTS = {"title": optional(TEXT), "description": optional(TEXT)}
_ANNOTATED = _TEXTS | {
    "annotations": optional(
        mapping(LABEL, record("an annotation", _TEXTS | _numbers(may=("position", "size"))))
    )
}
_FACTORS = list_of(part("factor", Factor, static.SavedBlock, CompactCPD))
_ROWS = numbers_or(part("table", TableCPD, DiscreteCPD))
_CUSTOM = {"name": TEXT, "parameters": mapping(TEXT, NUMBERS), "settings": mapping(TEXT, LABEL)}
_LINEAR = _numbers(
    *("initial_mean", "initial_cov", "transition", "transition_cov", "emission", "emission_cov"),
    may=("transition_offset", "emission_offset", "transition_input", "emission_input"),
) | {"output_names": optional(LABELS), "input_names": optional(LABELS)}
_ATTRIBUTES = {"attributes": list_of(part("attribute", Attribute))}
_TUPLES = optional(mapping(LABEL, list_of(LABELS)))
_OBJECTS = {"objects": mapping(LABEL, TEXTS)}
# One number for every edge, or a pair for those down and across.
_EDGES = Field(
    lambda value, codec: (row_of(NUMBERS, NUMBERS) if isinstance(value, tuple) else NUMBERS).write(
        value, codec
    ),
    lambda data, codec: (row_of(NUMBERS, NUMBERS) if type(data) is list else NUMBERS).read(data, codec),
)

# fmt: off
MODELS = [
    # Factors and CPDs
    Kind("factor", Factor, {"scope": LABELS, **_TABLE, "states": STATES}, static.table_parts),
    Kind("table-cpd", TableCPD, {**_FAMILY, **_TABLE, "states": STATES}, static.table_parts),
    Kind("factor-block", FactorBlock, {"variables": LABELS, "scopes": WHOLES, **_TABLE},
         lambda b: {"variables": b.scope, "scopes": b.members, **static.entries(b.parameters, b.is_log)},
         static.factor_block),
    Kind("feature", Feature, {"terms": list_of(part("term", Term))}, build=lambda terms: Feature._of(*terms)),
    Kind("clause", Clause, {"literals": mapping(LABEL, FLAG)}),
    compact.compact("noisy-or", NoisyOr, _GATE, lambda _, on: compact.active(on)),
    compact.compact("noisy-and", NoisyAnd, _GATE, lambda _, on: compact.active(on)),
    compact.compact("noisy-max", NoisyMax, {"effects": list_of(NUMBERS), "leak": optional(NUMBERS), **_ON},
                    compact.noisy_max_parts, compact.noisy_max),
    compact.compact("logistic-cpd", LogisticCPD,
                    {**_numbers("weights", "intercept"), **_ON,
                     "coding": optional(mapping(LABEL, mapping(LABEL, NUMBERS)))},
                    compact.logistic_parts),
    compact.compact("symmetric-cpd", SymmetricCPD,
                    {"operation": optional(TEXT), "operation_cases": optional(mapping(LABEL, LABEL)),
                     "effects": optional(list_of(NUMBERS)), **_numbers(may=("shared_effect", "leak")),
                     "values": optional(LABELS), "output_rows": optional(mapping(LABEL, NUMBERS)),
                     "output_labels": optional(mapping(LABEL, LABEL)), **_ON},
                    compact.symmetric_parts, compact.symmetric),
    compact.compact("deterministic-cpd", DeterministicCPD, {"outputs": mapping(LABEL, LABEL)},
                    compact.deterministic_parts, compact.deterministic),
    compact.compact("tree-cpd", TreeCPD, {"leaves": _CONTEXTS}, compact.contexts("leaves", "leaves"), compact.tree),
    compact.compact("rule-cpd", RuleCPD, {"rules": _CONTEXTS}, compact.contexts("rules", "probs")),
    compact.compact("encapsulated-cpd", EncapsulatedCPD,
                    {"output": LABEL, "network": shared("conditional network", ConditionalBayesianNetwork)},
                    lambda cpd, output: {"output": cpd.network.variables[output]}),
    compact.compact("discrete-cpd", DiscreteCPD, _CUSTOM, compact.custom_parts, compact.custom(DiscreteCPD)),
    # Continuous variables
    Kind("density-cpd", DensityCPD, {"child": optional(LABEL), "names": optional(LABELS), "parents": LABELS, **_CUSTOM},
         compact.custom_parts, compact.custom(DensityCPD)),
    Kind("mixture-cpd", MixtureCPD, {"probs": NUMBERS, "components": part("continuous CPD", ContinuousCPD, Gaussian)},
         static.mixture_parts),
    Kind("independent-cpd", IndependentCPD,
         {"names": LABELS, "parents": LABELS, "family": part("family", families.Family),
          **_numbers(may=static.FAMILY_PARAMETERS)},
         static.independent_parts),
    Kind("linear-gaussian", LinearGaussian,
         {**_FAMILY, "discrete": LABELS, **_numbers("intercept", "weights", may=("std", "var"))},
         static.linear_parts),
    Kind("threshold-cpd", ThresholdCPD,
         {"child": LABEL, "parent": LABEL, **_numbers("threshold", "below", "above"), "on": optional(LABEL)},
         lambda cpd: {"parent": cpd.continuous[0]}, lambda parent, **rest: ThresholdCPD(parent=[parent], **rest)),
    Kind("family-cpd", families.FamilyCPD,
         {**_FAMILY, "family": part("family", families.Family), **_numbers(may=static.FAMILY_PARAMETERS)},
         static.family_parts),
    Kind("gaussian", Gaussian, {"scope": LABELS, **_numbers("mean", may=("cov", "root"))},
         static.gaussian_parts, static.gaussian),
    Kind("canonical-factor", CanonicalFactor, {"scope": LABELS, **_numbers("information", "potential", "log_scale")}),
    Kind("bernoulli-family", families.Bernoulli, {}),
    Kind("categorical-family", families.Categorical, {"states": WHOLE},
         lambda family: {"states": family.size + 1}, static.categorical),
    Kind("exponential-distribution-family", families.Exponential, {}),
    Kind("gamma-family", families.Gamma, {}),
    Kind("gaussian-family", families.Gaussian, {}),
    Kind("geometric-family", families.Geometric, {}),
    Kind("poisson-family", families.Poisson, {}),
    # Static models
    Kind("bayesian-network", BayesianNetwork,
         {"states": STATES, "cpds": list_of(part("discrete CPD", TableCPD, static.SavedBlock, CompactCPD)),
          **_ANNOTATED},
         lambda model: {"cpds": static.factors_of(model), **static.annotation_parts(model)},
         static.annotated(static.bayesian_network), lambda m: not m.continuous),
    Kind("hybrid-network", BayesianNetwork, {"states": STATES, "cpds": _CPDS, **_ANNOTATED},
         lambda model: {"cpds": static.hybrid_cpds(model), **static.annotation_parts(model)},
         static.annotated(BayesianNetwork)),
    Kind("conditional-network", ConditionalBayesianNetwork,
         {"inputs": LABELS, "states": STATES, "cpds": _DISCRETE_CPDS},
         lambda model: {"cpds": static.factors_of(model)}),
    Kind("markov-network", MarkovNetwork, {"states": STATES, "factors": _FACTORS},
         lambda model: {"factors": static.factors_of(model)}, static.markov_network),
    Kind("chain-graph", ChainGraph,
         {"states": STATES, "nodes": LABELS, "arcs": list_of(row_of(LABEL, LABEL)), "factors": _FACTORS},
         static.chain_graph_parts, static.chain_graph),
    Kind("log-linear-model", LogLinearModel,
         {"states": STATES, "features": list_of(part("feature", Feature)), "weights": NUMBERS},
         lambda model: {"features": static.features_of(model)}),
    Kind("ising-grid", IsingGrid, {"field": NUMBERS, "coupling": _EDGES}),
    Kind("potts-grid", PottsGrid, {"labels": LABELS, "costs": NUMBERS, "penalty": _EDGES},
         lambda grid: {"labels": grid.states[0]}, lambda labels, **rest: PottsGrid(states=labels, **rest)),
    Kind("chain", Chain, {"labels": LABELS, **_numbers("log_unary", "log_pairwise"), "lengths": optional(WHOLES)},
         lambda model: {"labels": model.states[0]}, lambda labels, **rest: chain(states=labels, **rest)),
    Kind("linear-chain-crf", LinearChainCRF,
         {"labels": LABELS, "features": TEXTS, **_numbers("weights", "transitions")},
         lambda crf: {"labels": crf.states}, lambda labels, **rest: LinearChainCRF(states=labels, **rest)),
    Kind("gmrf", GMRF,
         {"variables": LABELS, "sparse": FLAG, **_numbers("potential", "diagonal", "off_diagonal"), "edges": WHOLES},
         static.field_parts, static.field, static.is_matrix),
    Kind("gaussian-markov-network", GMRF, {"factors": list_of(part("factor", CanonicalFactor))},
         build=MarkovNetwork),
    # Time
    Kind("hmm", HMM,
         {"states": STATES, "initial": _ROWS, "transition": _ROWS,
          "emission": numbers_or(part("emission", TableCPD, DiscreteCPD, Gaussian, ContinuousCPD)),
          "schedule": optional(WHOLES), "cyclic": FLAG},
         templates.hmm_parts),
    Kind("dbn", DBN,
         {"states": STATES, "initial": _CPDS, "step": _CPDS, "schedule": optional(mapping(LABEL, LABELS)),
          "cyclic": FLAG, "tied": optional(mapping(LABEL, WHOLES))},
         templates.dbn_parts),
    Kind("lds", LDS, _LINEAR, build=templates.linear_system(LDS)),
    Kind("switching-lds", SwitchingLDS, {"states": STATES, **_numbers("mode_initial", "mode_transition"), **_LINEAR},
         lambda m: {"mode_initial": static.rows(m.mode_initial), "mode_transition": static.rows(m.mode_transition)},
         templates.linear_system(SwitchingLDS)),
    Kind("moment-matching", MomentMatching, {"model": part("switching model", SwitchingLDS, DBN)}),
    Kind("conditional-rates", ConditionalRates, {**_FAMILY, "rates": NUMBERS},
         lambda rates: {"rates": templates.rates_of(rates)}),
    Kind("ctbn", CTBN,
         {"initial": part("Bayesian network", BayesianNetwork), "rates": list_of(part("rates", ConditionalRates))}),
    # Grammars
    Kind("pcfg", PCFG, {"symbols": LABELS, "vocabulary": LABELS, "logits": FLAG, **_numbers(*PCFG._leaves)},
         lambda grammar: dict(zip(PCFG._leaves, grammar._settled()._children()))),
    # Relations
    Kind("attribute", Attribute, {"name": TEXT, "classes": TEXTS, "labels": LABELS},
         lambda each: {"labels": each.states}, lambda labels, **rest: Attribute(states=labels, **rest)),
    Kind("prm", PRM, {**_ATTRIBUTES, "cpds": _DISCRETE_CPDS}, lambda m: {"cpds": templates.template_cpds(m)}),
    Kind("plate-model", PlateModel, {**_ATTRIBUTES, "cpds": _DISCRETE_CPDS}, lambda m: {"cpds": m.cpds.values()}),
    Kind("template-factor", TemplateFactor,
         {"scope": TEXTS, "where": optional(TEXT), **_TABLE, **_numbers(may=("feature", "weight"))},
         templates.template_factor_parts),
    Kind("relational-markov-network", RelationalMarkovNetwork,
         {**_ATTRIBUTES, "factors": list_of(part("template factor", TemplateFactor))},
         lambda model: {"factors": templates.template_factors(model)}),
    Kind("skeleton", Skeleton, {"objects": mapping(LABEL, LABELS), "legal": _TUPLES, "relations": _TUPLES,
                                "columns": optional(mapping(LABEL, LABELS))},
         templates.skeleton_parts, templates.skeleton),
    Kind("skeleton-mixture", SkeletonMixture,
         {"template": part("template", RelationalModel), "skeletons": list_of(part("skeleton", Skeleton)),
          "probs": NUMBERS},
         lambda mixture: {"probs": static.rows(mixture.probs)}, templates.skeleton_mixture),
    Kind("markov-logic", MarkovLogic,
         {"predicates": TEXTS, "formulas": TEXTS, "weights": NUMBERS, "hard": TEXTS, **_OBJECTS},
         build=templates.markov_logic),
    Kind("database", Database, {"facts": mapping(LABEL, LABEL), **_OBJECTS}, lambda facts: {"facts": facts}),
]

# What stands only inside a model.
PARTS = [
    Kind("copies", static.SavedBlock, {"scopes": WHOLES, **_TABLE}),
    Kind("indicator-term", Term, {"labels": mapping(LABEL, LABEL)},
         lambda term: {"labels": zip(term.scope, term.function)},
         lambda labels: Feature.indicator(labels).terms[0], static.is_indicator),
    Kind("table-term", Term, {"scope": LABELS, "values": NUMBERS}, lambda term: {"values": term.function},
         lambda scope, values: Feature(scope, values).terms[0], static.is_table),
    Kind("summed-term", Term, {"variables": LABELS, "scopes": WHOLES, "values": NUMBERS},
         lambda term: {"variables": term.scope, "scopes": term.members, "values": term.function},
         static.summed_term, static.is_summed),
    # Names and labels
    Kind("previous", Previous, {"name": LABEL}, build=previous),
    Kind("related", Related,
         {"atom": TEXT, "where": optional(TEXT), "aggregate": optional(TEXT), "empty": optional(LABEL),
          "on": optional(LABEL), "bins": optional(LABELS)}),
    Kind("float", float, {"value": NUMBERS}, lambda x: {"value": x}, lambda value: value.item(), lambda x: x == x),
    Kind("bytes", bytes, {"hex": TEXT}, lambda data: {"hex": data.hex()}, lambda hex: bytes.fromhex(hex)),
    Kind("set", frozenset, {"members": LABELS},
         lambda members: {"members": sorted(members, key=repr)}, lambda members: frozenset(members)),
    Kind("date", date, {"text": TEXT}, lambda day: {"text": day.isoformat()}, lambda text: date.fromisoformat(text)),
    Kind("timestamp", fields.Timestamp, {"text": TEXT}, build=fields.timestamp),
    Kind("interval", fields.Interval, {"left": LABEL, "right": LABEL, "closed": TEXT}, build=fields.interval),
]
# fmt: on
MODEL = part("model", *[kind.cls for kind in MODELS])

_WRITTEN = "it is made of Python functions, and a file holds no code"
_ANSWER = "it is an answer, and not a model"
REFUSALS: dict[type, str] = {
    CRF: "its scores are a Python function, and a file holds no code. Save crf.given(x), or keep "
    "crf.parameters beside the program",
    Term: "a feature that is a Python function can be written out only within its model",
    families.ExponentialFamily: _WRITTEN,
    families.CurvedFamily: _WRITTEN,
    families.FactorFamily: _WRITTEN,
    families.BayesianFamily: "save the network that it is the family of",
    families.MarkovFamily: "save the model that it is the family of",
    families.Family: "only the named families, such as Poisson(), are data",
    CPD: "a CPD of your own is saved if it is a DiscreteCPD or a DensityCPD that has saved_as=",
    Fit: "save its .model",
    LearnedGraph: "save the network that BayesianNetwork.learn fits to its .graph",
    BDeu: "it is a setting of a fit. Save the fitted model",
    Cases: "cases are not a model. Write cases.to_pandas() to a file",
    **dict.fromkeys(
        [Marginals, MostProbable, Parse, PlanSummary, CliqueTree, SensitivityFunction, Mixture], _ANSWER
    ),
    families.FamilyMixture: _ANSWER,
    **dict.fromkeys([Beliefs, Belief, Path, Posteriors, WorldMarginals, MostProbableWorld], _ANSWER),
    **dict.fromkeys(
        [Sequences, Observations], "observations are not a model. Keep the data that they came from"
    ),
}
