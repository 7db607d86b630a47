"""Probabilistic graphical models as tensor contractions.

Names are imported on first use, so that `pgmjax.graph` and `--help` do not wait for JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pgmjax import approximate as approximate
    from pgmjax import families as families
    from pgmjax import graph as graph
    from pgmjax import io as io
    from pgmjax import sklearn as sklearn
    from pgmjax.analysis.clique_trees import CliqueTree as CliqueTree
    from pgmjax.analysis.sensitivity import SensitivityFunction as SensitivityFunction
    from pgmjax.core.cases import Cases as Cases
    from pgmjax.core.errors import Error as Error
    from pgmjax.core.errors import EvidenceError as EvidenceError
    from pgmjax.core.errors import FormatError as FormatError
    from pgmjax.core.errors import ImpossibleEvidence as ImpossibleEvidence
    from pgmjax.core.errors import ImpossibleRowsWarning as ImpossibleRowsWarning
    from pgmjax.core.errors import ModelError as ModelError
    from pgmjax.core.errors import TooLarge as TooLarge
    from pgmjax.core.options import options as options
    from pgmjax.display.drawing import draw as draw
    from pgmjax.factors.compact.contexts import RuleCPD as RuleCPD
    from pgmjax.factors.compact.contexts import TreeCPD as TreeCPD
    from pgmjax.factors.compact.deterministic import DeterministicCPD as DeterministicCPD
    from pgmjax.factors.compact.logistic import LogisticCPD as LogisticCPD
    from pgmjax.factors.compact.logistic import ThresholdCPD as ThresholdCPD
    from pgmjax.factors.compact.noisy import NoisyAnd as NoisyAnd
    from pgmjax.factors.compact.noisy import NoisyMax as NoisyMax
    from pgmjax.factors.compact.noisy import NoisyOr as NoisyOr
    from pgmjax.factors.compact.symmetric import SymmetricCPD as SymmetricCPD
    from pgmjax.factors.composite import IndependentCPD as IndependentCPD
    from pgmjax.factors.composite import MixtureCPD as MixtureCPD
    from pgmjax.factors.cpd import CPD as CPD
    from pgmjax.factors.custom.density import DensityCPD as DensityCPD
    from pgmjax.factors.custom.discrete import DiscreteCPD as DiscreteCPD
    from pgmjax.factors.gaussian.canonical import CanonicalFactor as CanonicalFactor
    from pgmjax.factors.gaussian.gaussian import Gaussian as Gaussian
    from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian as LinearGaussian
    from pgmjax.factors.gaussian.mixture import Mixture as Mixture
    from pgmjax.factors.tables.block import FactorBlock as FactorBlock
    from pgmjax.factors.tables.factor import Factor as Factor
    from pgmjax.factors.tables.features import Feature as Feature
    from pgmjax.factors.tables.table_cpd import TableCPD as TableCPD
    from pgmjax.inference.plan_summary import PlanSummary as PlanSummary
    from pgmjax.inference.results import Marginals as Marginals
    from pgmjax.inference.results import MostProbable as MostProbable
    from pgmjax.io import load as load
    from pgmjax.io import save as save
    from pgmjax.learning.settings import BDeu as BDeu
    from pgmjax.learning.settings import Fit as Fit
    from pgmjax.models.chain import chain as chain
    from pgmjax.models.chain_graph import ChainGraph as ChainGraph
    from pgmjax.models.conditional import ConditionalBayesianNetwork as ConditionalBayesianNetwork
    from pgmjax.models.conditional import EncapsulatedCPD as EncapsulatedCPD
    from pgmjax.models.crf import CRF as CRF
    from pgmjax.models.grammar.pcfg import PCFG as PCFG
    from pgmjax.models.grammar.sentences import Parse as Parse
    from pgmjax.models.linear_chain_crf import LinearChainCRF as LinearChainCRF
    from pgmjax.models.log_linear import IsingGrid as IsingGrid
    from pgmjax.models.log_linear import LogLinearModel as LogLinearModel
    from pgmjax.models.log_linear import PottsGrid as PottsGrid
    from pgmjax.models.model import Model as Model
    from pgmjax.models.networks import GMRF as GMRF
    from pgmjax.models.networks import BayesianNetwork as BayesianNetwork
    from pgmjax.models.networks import MarkovNetwork as MarkovNetwork
    from pgmjax.models.relational.families import Related as Related
    from pgmjax.models.relational.given import Observations as Observations
    from pgmjax.models.relational.logic.model import MarkovLogic as MarkovLogic
    from pgmjax.models.relational.logic.world import Database as Database
    from pgmjax.models.relational.markov import RelationalMarkovNetwork as RelationalMarkovNetwork
    from pgmjax.models.relational.markov import TemplateFactor as TemplateFactor
    from pgmjax.models.relational.mixture import SkeletonMixture as SkeletonMixture
    from pgmjax.models.relational.plates.model import PlateModel as PlateModel
    from pgmjax.models.relational.prm import PRM as PRM
    from pgmjax.models.relational.skeleton import Attribute as Attribute
    from pgmjax.models.relational.skeleton import Skeleton as Skeleton
    from pgmjax.models.relational.template import MostProbableWorld as MostProbableWorld
    from pgmjax.models.relational.template import Posteriors as Posteriors
    from pgmjax.models.relational.template import RelationalModel as RelationalModel
    from pgmjax.models.relational.template import WorldMarginals as WorldMarginals
    from pgmjax.models.structure import LearnedGraph as LearnedGraph
    from pgmjax.models.structure import learn_graph as learn_graph
    from pgmjax.models.structure import score_graph as score_graph
    from pgmjax.models.temporal.base import TemporalModel as TemporalModel
    from pgmjax.models.temporal.ctbn import CTBN as CTBN
    from pgmjax.models.temporal.dbn import DBN as DBN
    from pgmjax.models.temporal.hmm import HMM as HMM
    from pgmjax.models.temporal.lds import LDS as LDS
    from pgmjax.models.temporal.lds import SwitchingLDS as SwitchingLDS
    from pgmjax.models.temporal.rates import ConditionalRates as ConditionalRates
    from pgmjax.models.temporal.sequences import Belief as Belief
    from pgmjax.models.temporal.sequences import Beliefs as Beliefs
    from pgmjax.models.temporal.sequences import Path as Path
    from pgmjax.models.temporal.sequences import Sequences as Sequences
    from pgmjax.models.temporal.structured import coupled_hmm as coupled_hmm
    from pgmjax.models.temporal.structured import factorial_hmm as factorial_hmm
    from pgmjax.models.temporal.structured import hierarchical_hmm as hierarchical_hmm
    from pgmjax.models.temporal.structured import mixed_memory_hmm as mixed_memory_hmm
    from pgmjax.models.temporal.template import previous as previous

__version__ = "0.3.0"

_PACKAGES = ("approximate", "families", "graph", "io")
_HOMES = {
    "Attribute": "models.relational.skeleton",
    "BDeu": "learning.settings",
    "BayesianNetwork": "models.networks",
    "Belief": "models.temporal.sequences",
    "Beliefs": "models.temporal.sequences",
    "CPD": "factors.cpd",
    "CRF": "models.crf",
    "CTBN": "models.temporal.ctbn",
    "CanonicalFactor": "factors.gaussian.canonical",
    "Cases": "core.cases",
    "ChainGraph": "models.chain_graph",
    "CliqueTree": "analysis.clique_trees",
    "ConditionalBayesianNetwork": "models.conditional",
    "ConditionalRates": "models.temporal.rates",
    "DBN": "models.temporal.dbn",
    "Database": "models.relational.logic.world",
    "DensityCPD": "factors.custom.density",
    "DeterministicCPD": "factors.compact.deterministic",
    "DiscreteCPD": "factors.custom.discrete",
    "EncapsulatedCPD": "models.conditional",
    "Error": "core.errors",
    "EvidenceError": "core.errors",
    "Factor": "factors.tables.factor",
    "FactorBlock": "factors.tables.block",
    "Feature": "factors.tables.features",
    "Fit": "learning.settings",
    "FormatError": "core.errors",
    "GMRF": "models.networks",
    "Gaussian": "factors.gaussian.gaussian",
    "HMM": "models.temporal.hmm",
    "ImpossibleEvidence": "core.errors",
    "ImpossibleRowsWarning": "core.errors",
    "IndependentCPD": "factors.composite",
    "IsingGrid": "models.log_linear",
    "LDS": "models.temporal.lds",
    "LearnedGraph": "models.structure",
    "LinearChainCRF": "models.linear_chain_crf",
    "LinearGaussian": "factors.gaussian.linear_gaussian",
    "LogLinearModel": "models.log_linear",
    "LogisticCPD": "factors.compact.logistic",
    "Marginals": "inference.results",
    "MarkovLogic": "models.relational.logic.model",
    "MarkovNetwork": "models.networks",
    "Mixture": "factors.gaussian.mixture",
    "MixtureCPD": "factors.composite",
    "Model": "models.model",
    "ModelError": "core.errors",
    "MostProbable": "inference.results",
    "MostProbableWorld": "models.relational.template",
    "NoisyAnd": "factors.compact.noisy",
    "NoisyMax": "factors.compact.noisy",
    "NoisyOr": "factors.compact.noisy",
    "Observations": "models.relational.given",
    "PCFG": "models.grammar.pcfg",
    "PRM": "models.relational.prm",
    "Parse": "models.grammar.sentences",
    "Path": "models.temporal.sequences",
    "PlanSummary": "inference.plan_summary",
    "PlateModel": "models.relational.plates.model",
    "Posteriors": "models.relational.template",
    "PottsGrid": "models.log_linear",
    "Related": "models.relational.families",
    "RelationalMarkovNetwork": "models.relational.markov",
    "RelationalModel": "models.relational.template",
    "RuleCPD": "factors.compact.contexts",
    "SensitivityFunction": "analysis.sensitivity",
    "Sequences": "models.temporal.sequences",
    "Skeleton": "models.relational.skeleton",
    "SkeletonMixture": "models.relational.mixture",
    "SwitchingLDS": "models.temporal.lds",
    "SymmetricCPD": "factors.compact.symmetric",
    "TableCPD": "factors.tables.table_cpd",
    "TemplateFactor": "models.relational.markov",
    "TemporalModel": "models.temporal.base",
    "ThresholdCPD": "factors.compact.logistic",
    "TooLarge": "core.errors",
    "TreeCPD": "factors.compact.contexts",
    "WorldMarginals": "models.relational.template",
    "chain": "models.chain",
    "coupled_hmm": "models.temporal.structured",
    "draw": "display.drawing",
    "factorial_hmm": "models.temporal.structured",
    "hierarchical_hmm": "models.temporal.structured",
    "learn_graph": "models.structure",
    "load": "io",
    "mixed_memory_hmm": "models.temporal.structured",
    "options": "core.options",
    "previous": "models.temporal.template",
    "save": "io",
    "score_graph": "models.structure",
}
__all__ = [*_HOMES, *_PACKAGES]


def __getattr__(name: str) -> object:
    # `sklearn` needs an extra, so it is not among the names that `import *` loads.
    if name in _PACKAGES or name == "sklearn":
        return import_module(f"pgmjax.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'pgmjax' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"pgmjax.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
