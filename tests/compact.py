"""Random compact CPDs, each beside a table worked out from its definition alone."""

import operator
from functools import reduce
from itertools import product

import numpy as np

import pgmjax as pj


def rows(rng, *shape, zeros=0.15):
    table = rng.gamma(0.8, size=shape) * (rng.random(shape) >= zeros)
    table[..., 0] += table.sum(-1) == 0
    return table / table.sum(-1, keepdims=True)


def chances(rng, count):
    return np.where(rng.random(count) < 0.15, rng.integers(2, size=count), rng.random(count))


def noisy_gate(rng, child, parents, states, kind):
    probs, (leak,) = chances(rng, len(parents)), chances(rng, 1)
    on = {name: str(rng.choice(states[name])) for name in [*parents, child]}
    is_or = kind is pj.NoisyOr

    def chance(*labels):
        *causes, effect = [(label == on[name]) == is_or for name, label in zip(on, labels)]
        calm = (1 - leak) * np.prod(1 - probs[np.array(causes, bool)])
        return 1 - calm if effect else calm

    return kind(child, parents, probs, leak, on=on, states=states), chance


def folded(effects, leak, operation):
    """P(Z), from every combination of effects."""
    result = {}
    for combination in product(*[enumerate(each) for each in [*effects, *leak]]):
        values, weights = zip(*combination)
        z = reduce(operation, values)
        result[z] = result.get(z, 0) + np.prod(weights)
    return result


def noisy_max(rng, child, parents, states):
    levels = states[child]
    tables = [rows(rng, len(states[name]), len(levels)) for name in parents]
    given, leak = list(tables), rows(rng, len(levels))
    for at, name in enumerate(parents):
        if len(states[name]) == 2 and rng.random() < 0.5:
            off = states[name].index("s0")
            tables[at][off], given[at] = np.eye(len(levels))[0], tables[at][1 - off]

    def chance(*labels):
        own = [table[states[name].index(label)] for table, name, label in zip(tables, parents, labels)]
        level = levels.index(labels[-1])
        below = np.prod([np.cumsum([0, *row]) for row in [*own, leak]], axis=0)
        return below[level + 1] - below[level]

    return pj.NoisyMax(child, parents, given, leak, on="s1", states=states), chance


def symmetric(rng, child, parents, states):
    name, function = [("sum", operator.add), ("xor", operator.xor), ("min", min), (None, np.gcd)][
        rng.integers(4)
    ]
    tables = [rows(rng, len(states[parent]), 2, zeros=rng.choice([0.1, 0.9])) for parent in parents]
    leak = [rows(rng, 2)] if rng.random() < 0.5 or not parents else []
    labels, noisy = states[child], rng.random() < 0.5
    readout = (
        rows(rng, 12, len(labels)) if noisy else np.eye(len(labels))[np.arange(12).clip(0, len(labels) - 1)]
    )
    output = dict(enumerate(readout)) if noisy else lambda z: labels[min(z, len(labels) - 1)]

    def chance(*case):
        own = [table[states[parent].index(label)] for table, parent, label in zip(tables, parents, case)]
        return sum(p * readout[z, labels.index(case[-1])] for z, p in folded(own, leak, function).items())

    cpd = pj.SymmetricCPD(
        child,
        parents,
        name or function,
        tables or None,
        leak=leak[0] if leak else None,
        output=output,
        states=states,
    )
    return cpd, chance


def tree(rng, child, parents, states):
    def grow(untested):
        if not untested or rng.random() < 0.3:
            return rows(rng, len(states[child]))
        name, *rest = rng.permutation(untested).tolist()
        return name, {label: grow(rest[:2]) for label in rng.permutation(states[name]).tolist()}

    def chance(*labels):
        node = root
        while isinstance(node, tuple):
            node = node[1][labels[parents.index(node[0])]]
        return node[states[child].index(labels[-1])]

    root = grow(parents)
    return pj.TreeCPD(child, parents, root, states=states), chance


def rule_set(rng, child, parents, states):
    cpd, chance = tree(rng, child, parents, states)
    rules = []
    # Splitting single rules leaves the child's states with different contexts.
    for assignment, p in cpd.rules:
        free = [name for name in parents if name not in assignment][: rng.random() < 0.3]
        rules += [
            ({**assignment, **dict(zip(free, more))}, p) for more in product(*[states[n] for n in free])
        ]
    return pj.RuleCPD(child, parents, [rules[i] for i in rng.permutation(len(rules))], states=states), chance


def deterministic(rng, child, parents, states):
    cases = {case: str(rng.choice(states[child])) for case in product(*[states[name] for name in parents])}
    cpd = pj.DeterministicCPD(child, parents, lambda *case: cases[case], states=states)
    return cpd, lambda *labels: float(cases[labels[:-1]] == labels[-1])


def logistic(rng, child, parents, states):
    inputs = [
        (at, label)
        for at, n in enumerate(parents)
        for label in (["s1"] if len(states[n]) == 2 else states[n])
    ]
    weights, intercept = (
        rng.normal(size=(len(states[child]), len(inputs))),
        rng.normal(size=len(states[child])),
    )

    def chance(*labels):
        scores = np.exp(intercept + weights @ np.array([labels[at] == label for at, label in inputs]))
        return scores[states[child].index(labels[-1])] / scores.sum()

    if len(states[child]) == 2:
        sign = 1 if states[child][1] == "s1" else -1
        numbers = sign * (weights[1] - weights[0]), sign * (intercept[1] - intercept[0])
        return pj.LogisticCPD(child, parents, *numbers, on="s1", states=states), chance
    return pj.LogisticCPD(child, parents, weights, intercept, on="s1", states=states), chance


def encapsulated(rng, child, parents, states):
    inputs = [f"in{at}" for at in range(len(parents))]
    inner = {"hidden": ["s1", "s0"], "out": states[child]} | {i: states[p] for i, p in zip(inputs, parents)}
    early, late = inputs[: len(inputs) // 2 + 1], inputs[len(inputs) // 2 :]
    first, of_hidden = random_cpd(rng, "hidden", early, inner)
    second, of_output = random_cpd(rng, "out", ["hidden", *late], inner)

    def chance(*labels):
        return sum(
            of_hidden(*labels[: len(early)], z) * of_output(z, *labels[len(inputs) // 2 :])
            for z in inner["hidden"]
        )

    network = pj.ConditionalBayesianNetwork([second, first], inputs, inner)
    return pj.EncapsulatedCPD(child, parents, network), chance


def table(rng, child, parents, states):
    values = rows(rng, *[len(states[name]) for name in [*parents, child]])
    cpd = pj.TableCPD(child, parents, values, states=states)
    return cpd, lambda *labels: values[tuple(states[n].index(label) for n, label in zip(cpd.scope, labels))]


def noisy_or(*arguments):
    return noisy_gate(*arguments, pj.NoisyOr)


def noisy_and(*arguments):
    return noisy_gate(*arguments, pj.NoisyAnd)


KINDS = [noisy_or, noisy_and, noisy_max, symmetric, tree, rule_set, deterministic, logistic, encapsulated]


def random_cpd(rng, child, parents, states, kind=None):
    """A CPD, and P(child | parents) as a function of their labels."""
    binary = all(len(states[name]) == 2 for name in [*parents, child])
    return (kind or rng.choice([*KINDS[0 if binary else 2 :], table]))(rng, child, parents, states)


def twins(rng, kind, count=None):
    """A network in which two CPDs of one kind share parents, and the same with tables. The model reorders labels."""
    count = count or int(rng.choice([1, 3, 7, 8]))
    choices = [2] if kind in (noisy_or, noisy_and) else [1, 2, 2, 2, 2, 3]
    own = {f"v{i}": [f"s{j}" for j in rng.permutation(rng.choice(choices))] for i in range(count + 1)}
    names, compact, tables = list(own), [], []
    for at, child in enumerate(names):
        special = at >= count - 1
        parents = rng.permutation(names[:at]).tolist()[: 7 if special else rng.integers(2)]
        cpd, chance = random_cpd(rng, child, parents, own, kind if special else table)
        labels = [own[name] for name in cpd.scope]
        values = np.reshape([chance(*case) for case in product(*labels)], list(map(len, labels)))
        compact.append(cpd)
        tables.append(pj.TableCPD(child, parents, values, states=own))
    states = {name: labels[:: rng.choice([1, 1, -1])] for name, labels in own.items()}
    return pj.BayesianNetwork(compact, states), pj.BayesianNetwork(tables, states)
