"""How large a Markov logic model may be. Each limit is checked before the work is done."""

# Of one formula.
MAX_CHARACTERS = 10_000
MAX_DEPTH = 64
MAX_VARIABLES = 32
MAX_STARS = 10
# Of a model, once `*` and `+` have been expanded.
MAX_FORMULAS = 2**15
# Arguments of a predicate.
MAX_ARITY = 16
# Objects in a range such as {1, ..., 10}, over all the ranges of a file.
MAX_RANGE = 2**20
# Bindings of one formula's variables, quantified ones included, that evidence has not already decided.
MAX_BINDINGS = 2**29
# Factors in a network that an exact fit solves again at every step.
MAX_FIT_FACTORS = 2**17
# Counting objects. Those that must be told apart: in one class, and as a share of all.
MAX_NAMED, MAX_NAMED_SHARE = 16, 0.5
# A quantified class of up to this many is named, where that share allows it.
MAX_NAMED_QUANTIFIED = 16
# The atoms in the groundings on those and on two others, and the entries of their tables.
MAX_NAMED_ATOMS, MAX_LIFTED_ENTRIES = 2**16, 2**23
# The weight that every world may have to pay. Float64 then rounds a log-posterior by about 2e-4.
MAX_FORCED_WEIGHT = 2.0**40
# A world of fewer atoms is always grounded.
MIN_LIFTED_ATOMS = 20
