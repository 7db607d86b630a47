"""`load` and `save`, which choose a format by the file's extension, and `from_pgmpy`."""

import gzip
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

from pgmjax.core.boundary import guarded
from pgmjax.core.errors import FormatError, ModelError, listing
from pgmjax.core.names import Name
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian
from pgmjax.factors.tables.factor import Factor
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.io import limits
from pgmjax.io.alchemy import read_mln
from pgmjax.io.bif import read_bif, write_bif
from pgmjax.io.dimacs import read_cnf
from pgmjax.io.net import read_net, write_net
from pgmjax.io.netica import read_dnet
from pgmjax.io.saved import read_json, write_json
from pgmjax.io.source import FilePath, is_gzipped, replacing
from pgmjax.io.uai import read_uai, write_uai
from pgmjax.io.xdsl import read_xdsl
from pgmjax.io.xdsl_writer import write_xdsl
from pgmjax.io.xmlbif import read_xmlbif, write_xmlbif
from pgmjax.models.networks import BayesianNetwork, MarkovNetwork

# A reader takes a path, and opens it through `source.py`, which unzips it and limits its size.
_READERS: dict[str, Callable[[FilePath], Any]] = {
    ".bif": read_bif,
    ".uai": read_uai,
    ".xmlbif": read_xmlbif,
    ".bifxml": read_xmlbif,
    ".xml": read_xmlbif,
    ".net": read_net,
    ".oobn": read_net,
    ".xdsl": read_xdsl,
    ".dne": read_dnet,
    ".dnet": read_dnet,
    ".mln": read_mln,
    ".cnf": read_cnf,
    ".json": read_json,
}
# A writer gives the text in pieces, or raises a `FormatError` that says what its format cannot hold.
_WRITERS: dict[str, Callable[[Any], Iterable[str]]] = {
    ".bif": write_bif,
    ".uai": write_uai,
    ".xmlbif": write_xmlbif,
    ".bifxml": write_xmlbif,
    ".xml": write_xmlbif,
    ".net": write_net,
    ".xdsl": write_xdsl,
    ".json": write_json,
}

_Function = TypeVar("_Function")


@guarded
def load(path: FilePath) -> Any:
    """Read the model in a file.

    A file is read whole or not at all, and nothing in it is ever run.

    Args:
        path: Its extension tells the format: `.json`, `.bif`, `.xmlbif` (or `.bifxml` or `.xml`), `.uai`,
            Hugin's `.net`, GeNIe's `.xdsl`, Netica's `.dne` (or `.dnet`), DIMACS `.cnf` or Alchemy's `.mln`.
            `.gz` may follow it.

    Returns:
        Whatever was saved, for `.json`. Otherwise a `BayesianNetwork`, with any titles, descriptions and
        positions in its `.annotations`; a `MarkovNetwork` for `.cnf` and for some `.uai` files; or a `MarkovLogic`.

    Raises:
        FormatError: The file cannot be opened or is malformed. The message gives the place and the cause.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     pj.save(pj.BayesianNetwork([pj.TableCPD("rain", [], [0.8, 0.2])]), f"{folder}/rain.bif")
        ...     pj.load(f"{folder}/rain.bif").cpd("rain").values
        array([0.8, 0.2])
    """
    return _chosen(_READERS, path, "reads")(path)


def save(model: object, path: FilePath) -> None:
    """Write a model to a file, which is replaced whole or not at all.

    Args:
        model: For `.json`, any model, CPD or factor that holds only data. For `.uai`, a discrete network.
            For the other formats a `BayesianNetwork`, which in `.net` and `.xdsl` may have linear Gaussians.
        path: Its extension picks the format: `.json`, `.bif`, `.xmlbif` (or `.bifxml` or `.xml`), `.uai`,
            Hugin's `.net` or GeNIe's `.xdsl`. If `.gz` follows that, the file is gzipped.

    Raises:
        FormatError: The format cannot hold this model. The message says which part.
    """
    if isinstance(model, str | Path):
        raise FormatError(f"save takes the model first and then the path, but was given {str(model)!r} first")
    write, size = writer_for(path), 0
    with (
        replacing(path) as stream,
        # With no name or time in its header, the same model gives the same bytes.
        gzip.GzipFile("", "wb", 6, stream.buffer, mtime=0)
        if is_gzipped(path)
        else nullcontext(stream.buffer) as file,
    ):
        try:
            for piece in write(model):
                size += file.write(piece.encode())
                if size > limits.MAX_BYTES:
                    raise FormatError(f"the text goes past the limit of {limits.MAX_BYTES:,} bytes")
        except UnicodeEncodeError as error:
            raise FormatError(
                f"cannot save {path}: UTF-8 cannot hold {error.object[error.start]!r}"
            ) from None
        except FormatError as error:
            raise FormatError(f"cannot save {path}: {error}") from None


def extension(path: FilePath) -> str:
    """The extension that tells a file's format, in lower case: ".bif" for "Alarm.BIF.gz"."""
    return Path(Path(path).stem if is_gzipped(path) else path).suffix.lower()


def writer_for(path: FilePath) -> Callable[[Any], Iterable[str]]:
    """The writer of the format that a file's extension stands for."""
    return _chosen(_WRITERS, path, "writes")


def _chosen(functions: Mapping[str, _Function], path: FilePath, verb: str) -> _Function:
    if extension(path) not in functions:
        raise FormatError(
            f"{path}: the extension must name a model format that pgmjax {verb} ({listing(functions)}), "
            "with .gz after it if the file is gzipped"
        )
    return functions[extension(path)]


# --- pgmpy's models, recognised by their methods so that pgmpy need not be installed.


def from_pgmpy(model: object) -> BayesianNetwork | MarkovNetwork:
    """Convert a model of pgmpy that is in memory.

    Names, states and numbers are kept. Tables that list a variable's states in different orders are aligned.

    Args:
        model: A discrete or linear Gaussian Bayesian network, a Markov network, a factor graph or a junction tree.

    Returns:
        A `BayesianNetwork` for the first two, and otherwise a `MarkovNetwork`.

    Raises:
        ModelError: A CPD is missing, is functional or disagrees with the graph, or the network is dynamic.
    """
    if hasattr(model, "get_inter_edges"):
        raise ModelError(
            "from_pgmpy does not take a dynamic network, whose CPDs are a template for its slices"
        )
    if hasattr(model, "get_cpds"):
        return _bayesian(model)
    if hasattr(model, "get_factors"):
        return _markov(model)
    raise ModelError(f"from_pgmpy takes a Bayesian or Markov network of pgmpy, not a {type(model).__name__}")


def _bayesian(model: Any) -> BayesianNetwork:
    theirs = {cpd.variable: cpd for cpd in model.get_cpds()}
    if missing := [name for name in model.nodes() if name not in theirs]:
        raise ModelError(f"the pgmpy model has no CPD for {listing(missing)}")
    cpds = [_cpd(theirs[name]) for name in model.nodes()]
    for cpd in cpds:
        if set(cpd.parents) != set(in_graph := list(model.predecessors(cpd.child))):
            raise ModelError(
                f"the CPD of {cpd.child} has the parents ({listing(cpd.parents)}), "
                f"but the pgmpy model's graph gives it ({listing(in_graph)})"
            )
    own = {cpd.child: cpd.states[cpd.child] for cpd in cpds if isinstance(cpd, TableCPD)}
    return BayesianNetwork(cpds, states=own)


def _cpd(cpd: Any) -> TableCPD | LinearGaussian:
    if hasattr(cpd, "beta") and hasattr(cpd, "std"):
        intercept, *weights = cpd.beta
        return LinearGaussian(
            cpd.variable, list(cpd.evidence), intercept=intercept, weights=weights, std=cpd.std
        )
    if not hasattr(cpd, "state_names"):
        raise ModelError(
            f"the CPD of {cpd.variable} is a {type(cpd).__name__}, not a table or a linear Gaussian"
        )
    # pgmpy's child comes first.
    child, *parents = cpd.variables
    table = _factor(cpd).transpose([*parents, child])
    return TableCPD(child, parents, table.values, states=table.states)


def _factor(factor: Any) -> Factor:
    return Factor(list(factor.variables), factor.values, states=factor.state_names)


def _markov(model: Any) -> MarkovNetwork:
    factors = [_factor(factor) for factor in model.get_factors()]
    states: dict[Name, Any] = {}
    for factor in reversed(factors):
        states.update(factor.states)
    nodes = list(model.nodes())
    if hasattr(model, "get_factor_nodes"):
        # A factor graph's other nodes stand for its factors.
        nodes = [node for node in nodes if node in states or not list(model.neighbors(node))]
    # A junction tree's nodes are tuples of variables.
    names = [
        name for node in nodes for name in (node if type(node) is tuple and node not in states else [node])
    ]
    if missing := [name for name in names if name not in states]:
        raise ModelError(f"the pgmpy model has no factor on {listing(missing)}, and so gives no states")
    return MarkovNetwork(factors, states={name: states[name] for name in names})
