"""Methods that are asked for by name, for models too wide to contract. Each result says how good it is."""

from pgmjax.approximate.graph_cuts import MinCut as MinCut
from pgmjax.approximate.graph_cuts import min_cut as min_cut
