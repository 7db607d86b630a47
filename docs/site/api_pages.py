"""A Sphinx extension that writes the API reference, a page for each topic, from the public names.

It only says which names go where. autodoc imports them, since some docstrings are completed at import.
"""

import inspect
import pkgutil
import re
import sys
from pathlib import Path

from typing_extensions import TypeAliasType

import pgmjax as pj

# Each topic's page, and the modules or single names that it lists. A name goes to the longest match.
TOPICS = {
    "Asking": ("asking.md", "models.model core inference"),
    "Models": ("models.md", "models factors"),
    "Compact CPDs": ("local-models.md", "factors.compact models.conditional"),
    "Log-linear models and grids": ("log-linear.md", "models.log_linear factors.tables.features"),
    "Chains and CRFs": ("crfs.md", "models.chain models.chain_graph models.crf models.linear_chain_crf"),
    "Gaussians": ("gaussians.md", "models.networks.GMRF factors.gaussian"),
    "Hybrid networks": (
        "hybrid.md",
        "factors.gaussian.mixture factors.compact.logistic.ThresholdCPD",
    ),
    "Exponential families": ("families.md", "factors.families models.families"),
    "Extending": ("extending.md", "factors.cpd factors.custom factors.composite"),
    "Time": ("time.md", "models.temporal"),
    "Tracking": ("tracking.md", "models.temporal.lds"),
    "Continuous time": ("continuous-time.md", "models.temporal.ctbn models.temporal.rates"),
    "Grammars": ("grammars.md", "models.grammar"),
    "Relations": ("relations.md", "models.relational"),
    "Markov logic": ("markov-logic.md", "models.relational.logic io.alchemy"),
    "Fitting": ("learning.md", "learning"),
    "Learning a graph": ("learning-graphs.md", "models.structure"),
    "Sensitivity": ("sensitivity.md", "models.model.Analysed analysis"),
    "Approximations": ("approximate.md", "approximate"),
    "Structure": ("structure.md", "analysis.clique_trees"),
    "Graphs": ("graph.md", "graph"),
    "Files": ("files.md", "io models.annotations"),
    "With scikit-learn": ("scikit-learn.md", "sklearn"),
    "Pictures": ("drawing.md", "display"),
}

# Classes that nobody builds by name: what a group of classes shares, and what calls return.
UNEXPORTED = (
    "models.model.Analysed",
    "models.directed.DirectedModel",
    "models.contents.FactorModel",
    "models.chain.Chain",
    "models.linear_chain_crf.TokenMarginals",
    "models.grammar.sentences.SpanMarginals",
    "factors.tables.factor.Table",
    "factors.compact.base.CompactCPD",
    "factors.families.custom.Curved",
    "models.annotations.Annotations",
    "models.annotations.Annotation",
    "display.picture.Picture",
)

# These need an extra, so `import pgmjax` does not list them.
IN_EXTRAS = ("sklearn.BayesianNetworkClassifier",)

# These are exported for annotations and `isinstance`, and not to be called.
RESULTS = pj.MostProbable, pj.PlanSummary, pj.CliqueTree, pj.SensitivityFunction, pj.LearnedGraph
RESULTS += pj.Beliefs, pj.Belief, pj.Path, pj.Sequences
RESULTS += pj.Observations, pj.Posteriors, pj.WorldMarginals, pj.MostProbableWorld

# Members through which the layers talk to each other, and JAX to them.
INTERNAL = re.compile(
    r"_.*|[A-Z_]+|tree_(un)?flatten|of|title|checked|validated|updated|holding|declared|fits_float32|signature"
    r"|suggested|bound|ready|settled|renamed|leaf_kinds|distributions|has_network|rows|decoupling|lower|edges"
    r"|log_table|log_prior|named_parameters|draw|mode|posterior|with_values|filled|default_states|is_valid"
    r"|position|positions|spelt|coded|keys|index|terms|spread|is_std|at|table|moments|tags|arranged"
    r"|parameter_axes|of_flat|with_logs|with_names|has_update|expected_log_prob|log_table_and_zeros"
    r"|likelihoods|conditioned|state_moments|by_state|rebuilt|informative|is_gaussian|is_vector|keeps_zeros"
    r"|at_each|with_lazy_logs|of_counts|carried|set_\w+_request|as_(table|linear|labelled_rows)"
    r"|(with_)?fit_arrays|frozen_in_full|relabelled|with_(continuous|repeated)_parents"
)
INTERNAL_TO_CPDS = "summary", "parts", "columns"
NAMESAKES = "Bounds.lower", "Cases.index", "CliqueTree.edges", "GMRF.is_valid", "MinCut.bound"
NAMESAKES += "Skeleton.index", "Skeleton.position"


def public_names():
    """Each public function and class, by its full name."""
    found = {}
    for name in pj.__all__:
        thing = getattr(pj, name)
        inside = vars(thing).items() if inspect.ismodule(thing) else [(None, thing)]
        for inner, member in inside:
            is_code = inspect.isclass(member) or inspect.isfunction(member)
            if is_code and not (inner or name).startswith("_") and member not in found.values():
                found[".".join(filter(None, ["pgmjax", name, inner]))] = member
    return found | {
        f"pgmjax.{path}": pkgutil.resolve_name(f"pgmjax.{path}") for path in UNEXPORTED + IN_EXTRAS
    }


def place_of(thing):
    """The topic of a function or class, and its rank there: in the order of the topic's modules, with errors last."""
    path = f"{thing.__module__.removeprefix('pgmjax.')}.{thing.__name__}."
    matches = [
        (len(home), topic, rank)
        for topic, (_, homes) in TOPICS.items()
        for rank, home in enumerate(homes.split())
        if path.startswith(f"{home}.")
    ]
    if not matches:
        raise LookupError(f"{path[:-1]} has no topic: add its module to TOPICS in {__file__}")
    _, topic, rank = max(matches)
    return topic, (inspect.isclass(thing) and issubclass(thing, Exception), rank)


def is_internal(kind, name):
    if issubclass(kind, pj.CPD) and name in INTERNAL_TO_CPDS:
        return True
    return INTERNAL.fullmatch(name) and f"{kind.__name__}.{name}" not in NAMESAKES


def members(kind):
    """The public methods and properties of a class, each with its docstring."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("pgmjax")]
    names = [name for base in ours for name in vars(base) if not is_internal(kind, name)]
    methods = [name for name in names if hasattr(inspect.getattr_static(kind, name), "__get__")]
    texts = {name: inspect.getdoc(getattr(kind, name)) for name in methods if name not in fields(kind)}
    return {name: text for name, text in texts.items() if text}


def fields(kind):
    """The public attributes that a class declares."""
    names = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]
    return [name for name in dict.fromkeys(names) if not is_internal(kind, name)]


def class_entry(name, kind, classes):
    """A class with its members, less those that a base with an entry of its own describes alike."""
    bases = [base for base in kind.__mro__[1:] if base in classes]
    inherited = {member for base in bases for member in members(base).items()}
    own = [member[0] for member in members(kind).items() if member not in inherited]
    is_built = name.removeprefix("pgmjax.") not in UNEXPORTED and not inspect.isabstract(kind)
    lines = [f".. autoclass:: {name}{'' if is_built and kind not in RESULTS else '()'}"]
    if own:
        lines += [f"   :members: {', '.join(own)}"]
    described = kind.__doc__ or ""
    attributes = [each for each in fields(kind) if not any(each in fields(base) for base in bases)]
    if attributes and "Attributes:" not in described:
        lines += ["", f"   Attributes: {', '.join(f'`{each}`' for each in attributes)}."]
    if bases:
        links = ", ".join(f":class:`~{classes[base]}`" for base in bases)
        lines += ["", f"   It is a kind of {links}, whose members it has too."]
    return lines


def heading(topic):
    """A title that tells the page from its guide among the results of a search."""
    title = f"{topic} (API)"
    return [title, "=" * len(title), ""]


def page(topic, things, classes):
    """The reStructuredText of one topic."""
    guide = TOPICS[topic][0].removesuffix(".md")
    lines = [*heading(topic), f"The guide to these is :doc:`../{guide}`.", ""]
    lines += [".. autosummary::", "   :signatures: none", "", *[f"   ~{name}" for name in things], ""]
    for name, thing in things.items():
        is_class = thing in classes
        lines += [*(class_entry(name, thing, classes) if is_class else [f".. autofunction:: {name}"]), ""]
    return "\n".join(lines)


def types_page():
    """The aliases that signatures name, from the modules that the public names have imported."""
    lines = [
        *heading("Types"),
        "These names stand in the signatures for the kinds of argument that are accepted.",
        "",
    ]
    for path in sorted(name for name in sys.modules if name.startswith("pgmjax.")):
        for name, alias in vars(sys.modules[path]).items():
            if isinstance(alias, TypeAliasType) and alias.__module__ == path and not name.startswith("_"):
                lines += [f".. autotype:: {path}.{name}", ""]
    return "\n".join(lines)


def write_pages(app):
    folder, things = Path(app.srcdir, "docs", "api"), public_names()
    classes = {thing: name for name, thing in things.items() if inspect.isclass(thing)}
    folder.mkdir(exist_ok=True)
    for stale in folder.glob("*.rst"):
        stale.unlink()
    places = {name: place_of(thing) for name, thing in things.items()}
    for topic in TOPICS:
        here = {name: things[name] for name in sorted(places, key=places.get) if places[name][0] == topic}
        (folder / f"{file_name(topic)}.rst").write_text(page(topic, here, classes), encoding="utf-8")
    (folder / "types.rst").write_text(types_page(), encoding="utf-8")


def file_name(topic):
    return re.sub(r"\W+", "-", topic.lower())


def list_pages(app, name, source):
    """Put the topics below the text of docs/api.md."""
    if name == "docs/api":
        entries = [f"{topic} <api/{file_name(topic)}>" for topic in [*TOPICS, "Types"]]
        source[0] += "\n".join(["", "```{toctree}", ":titlesonly:", *entries, "```", ""])


def keep_colons(app, what, name, thing, options, lines):
    """napoleon takes whatever comes before a colon in a result's description for its type, so give it an empty one."""
    starts = [at + 1 for at, line in enumerate(lines[:-1]) if line == "Returns:"]
    for at in [*starts, 0] if what in ("property", "attribute") and lines else starts:
        lines[at] = re.sub(r"^ *(?=\S)", r"\g<0>: ", lines[at])


def setup(app):
    app.connect("autodoc-process-docstring", keep_colons, priority=400)
    app.connect("builder-inited", write_pages)
    app.connect("source-read", list_pages)
    return {"parallel_read_safe": True}
