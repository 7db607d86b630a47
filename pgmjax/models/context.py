"""Separation in a Bayesian network, sharpened by what its CPDs know of themselves."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pgmjax import graph
from pgmjax.core.domain import Domain
from pgmjax.core.errors import EvidenceError
from pgmjax.core.names import Name
from pgmjax.graph.dependence import Dependence
from pgmjax.graph.graphs import Edge
from pgmjax.inference.evidence import gather

if TYPE_CHECKING:
    from pgmjax.models.directed import DirectedModel


def separated(
    network: "DirectedModel", x: Any, y: Any, given: Any, context: Any, deterministic: bool
) -> bool:
    """d-separation, which reads the CPDs' numbers only if a context or determinism is asked for."""
    if deterministic not in (True, False):
        raise EvidenceError(
            f"deterministic must be True or False, not {deterministic!r}: the CPDs tell which of them are"
        )
    dag, given = network.graph, () if given is None else given
    functions = (
        [name for name, cpd in network.cpds.items() if cpd.is_deterministic()] if deterministic else []
    )
    if context is None:
        return graph.is_deterministically_separated(dag, x, y, given, deterministic=functions)
    labels = labels_in(network.states, context)
    return graph.is_csi_separated(
        dag, x, y, given, context=labels, cpds=_dependences(network), deterministic=functions
    )


def spurious_edges(network: "DirectedModel", context: Any) -> list[Edge]:
    """The edges whose child does not vary with their parent in the context."""
    labels = labels_in(network.states, {} if context is None else context)
    return graph.spurious_edges(network.graph, labels, _dependences(network))


def positions_in(domain: Domain, labels: Any, role: str) -> dict[int, int]:
    """One dict of labels, read as evidence is, as a position for the number of each variable that has one."""
    if not isinstance(labels, Mapping):
        raise EvidenceError(f"{role} must be a dict of labels, not a {type(labels).__name__}")
    evidence = gather(domain, labels, None)
    return dict(zip(evidence.hard, evidence.codes[:, 0].tolist()))


def labels_in(domain: Domain, context: Any) -> dict[Name, Any]:
    """A context with each label spelt as the model spells it."""
    return {
        domain.names[v]: domain.labels[v][at] for v, at in positions_in(domain, context, "context").items()
    }


def _dependences(network: "DirectedModel") -> dict[Name, Dependence]:
    return {name: cpd.relevant_parents for name, cpd in network.cpds.items()}
