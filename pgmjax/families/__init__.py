"""Exponential families: named ones, a user's own, their products, and networks as families."""

from pgmjax.families.bayesian import BayesianFamily as BayesianFamily
from pgmjax.families.continuous import Exponential as Exponential
from pgmjax.families.continuous import Gamma as Gamma
from pgmjax.families.continuous import Gaussian as Gaussian
from pgmjax.families.cpd import FamilyCPD as FamilyCPD
from pgmjax.families.curved import CurvedFamily as CurvedFamily
from pgmjax.families.custom import ExponentialFamily as ExponentialFamily
from pgmjax.families.discrete import Bernoulli as Bernoulli
from pgmjax.families.discrete import Categorical as Categorical
from pgmjax.families.discrete import Geometric as Geometric
from pgmjax.families.discrete import Poisson as Poisson
from pgmjax.families.family import Family as Family
from pgmjax.families.markov import MarkovFamily as MarkovFamily
from pgmjax.families.mixture import FamilyMixture as FamilyMixture
from pgmjax.families.products import FactorFamily as FactorFamily
