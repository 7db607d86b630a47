"""The pictures that `draw` returns, and what they share with the HTML forms: short text and first rows."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from io import BytesIO
from math import log2
from pathlib import Path
from typing import Any, ClassVar, final

import numpy as np

from pgmjax.core.aliases import FilePath
from pgmjax.core.errors import Error, listing
from pgmjax.factors.cpd import MixedOverParents
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.gaussian.mixture import Mixture
from pgmjax.factors.tables.factor import Factor
from pgmjax.io.source import replacing

LONGEST_NAME = 40

# The colours of all pictures. Blue and amber stay apart for the colour-blind.
INK, GREY, PALE = "#1f2937", "#7b8794", "#e8ecf1"
BLUE, PALE_BLUE = "#3b7dd8", "#e4eefb"
AMBER, PALE_AMBER = "#d9820b", "#fdebc8"
RED = "#c2255c"

_STYLE = {
    # A name is text: not mathematics, and in SVG not outlines either.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",
    # The same picture gives the same file.
    "svg.hashsalt": "pgmjax",
    "font.size": 9,
    "text.color": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "legend.frameon": False,
}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


class Picture(ABC):
    """A picture that shows in a notebook, and can be saved."""

    FORMATS: ClassVar[tuple[str, ...]] = "svg", "png", "pdf"

    def render(self, format: str = "svg") -> bytes:
        """The picture as the contents of a file.

        Args:
            format: "svg", "png" or "pdf", or for a graph "dot".

        Returns:
            The bytes that `save` would write.
        """
        if format not in self.FORMATS:
            raise Error(f"this picture can be saved as {listing(self.FORMATS)}, but not as {format!r}")
        return self._render(format)

    def _turn(self, direction: str) -> None:
        """Make the arrows point another way."""
        raise Error("direction= is for a graph that is laid out in layers, and this picture is not")

    @abstractmethod
    def _resize(self, width: float, height: float | None) -> None:
        """Scale the picture to a width in inches, or to fit a box."""

    @abstractmethod
    def _render(self, format: str) -> bytes: ...

    def save(self, path: FilePath) -> None:
        """Write the picture to a file. A failure leaves what was there.

        Args:
            path: Its extension picks the format: `.svg`, `.png` or `.pdf`, or for a graph `.dot`.
        """
        contents = self.render(format_of(path))
        with replacing(path) as stream:
            stream.buffer.write(contents)

    def _repr_svg_(self) -> str:
        return self.render().decode()


@final
class Chart(Picture):
    """A matplotlib `figure`, which can be changed before it is saved. pyplot knows nothing of it."""

    def __init__(self, figure: Any) -> None:
        self.figure = figure

    def __repr__(self) -> str:
        return "<Chart>"

    def _resize(self, width: float, height: float | None) -> None:
        self.figure.set_size_inches(width, height or self.figure.get_figheight())

    def _render(self, format: str) -> bytes:
        stream = BytesIO()
        with extra("matplotlib").rc_context(_STYLE), warnings.catch_warnings():
            if format == "svg":
                # It is the viewer's fonts that will set the text.
                warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            self.figure.savefig(stream, format=format, dpi=144, metadata=_UNDATED.get(format))
        return stream.getvalue()


@contextmanager
def panels(count: int, height: float, width: float = 7.5) -> Iterator[tuple[Chart, list[Any]]]:
    """A chart, and its axes one above the other. Sizes are in inches."""
    with extra("matplotlib").rc_context(_STYLE):
        figure = extra("matplotlib.figure").Figure((width, count * height + 0.5), layout="constrained")
        yield Chart(figure), list(figure.subplots(count, sharex=True, squeeze=False)[:, 0])


def format_of(path: FilePath) -> str:
    """The format that a file's extension stands for."""
    if (format := Path(path).suffix.lower()[1:]) not in (*Picture.FORMATS, "dot"):
        raise Error(f"cannot write {path}: a picture's name must end in .svg, .png, .pdf or .dot")
    return format


def extra(module: str) -> Any:
    """Import a module of the optional `draw` extra, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(f"drawing needs the draw extra: pip install 'pgmjax[draw]' ({error})") from None


# --- Names and numbers as short, printable text. Each kind of output escapes it in its own way.


def text(name: object, longest: int = LONGEST_NAME) -> str:
    """One line that is never blank. A long one loses its middle, since names often differ only at the end."""
    whole = str(name)
    if len(whole) > longest:
        tail = longest // 3
        whole = f"{whole[: longest - tail - 1]}…{whole[-tail:]}"
    # XML has no way at all to write most control characters.
    whole = "".join([each if each.isprintable() else ascii(each)[1:-1] for each in whole])
    return whole if whole.strip() else repr(whole)


def some(names: Collection[object], most: int = 6) -> str:
    """The first few names, and how many more there are."""
    return listing(names, most, text)


def number(value: Any) -> str:
    """A number to four digits, or more where those would say too little. Anything else as it prints."""
    if not isinstance(value, float | np.floating):
        return text(value, 300)
    if 1000 <= abs(float(value)) < 1e12:
        return f"{value:,.1f}".removesuffix(".0")
    return f"{value:.12g}" if 0.9999 < value < 1 else f"{value:.4g}"


def percent(share: Any) -> str:
    """A probability that reads as 0% or 100% only if it is exactly that."""
    if share == 0 or share >= 1:
        return f"{share:.0%}"
    return "<0.1%" if share < 0.0005 else ">99.9%" if share >= 0.9995 else f"{share:.1%}"


def amount(count: int) -> str:
    """A count that may be too great for a float."""
    return f"{count:,}" if count < 10**15 else f"2^{log2(count):.0f}"


# --- The first few rows of a posterior, cut out before anything is computed from them.


def row_shape(posterior: Any) -> tuple[int, ...]:
    """The leading axes of a posterior: cases, sequences or steps."""
    if isinstance(posterior, Mixture | MixedOverParents):
        return row_shape(posterior.weights)
    if isinstance(posterior, Factor):
        return tuple(np.shape(posterior.parameters)[: np.ndim(posterior.parameters) - len(posterior.scope)])
    return tuple(np.shape(posterior.mean)[: -1 if hasattr(posterior, "scope") else None])


def corner(posterior: Any, rows: int, variables: int) -> Any:
    """The first `rows` along each leading axis of a posterior, and its first continuous `variables`."""
    return _cut(posterior, (*[slice(rows)] * len(row_shape(posterior)), ...), variables)


def _cut(posterior: Any, rows: tuple[Any, ...], variables: int) -> Any:
    if isinstance(posterior, Factor):
        return Factor.of(posterior.scope, posterior.parameters[rows], posterior.declared, posterior.is_log)
    if isinstance(posterior, Mixture):
        return Mixture(_cut(posterior.weights, rows, 0), _cut(posterior.components, rows, variables))
    if isinstance(posterior, MixedOverParents):
        return type(posterior)(_cut(posterior.weights, rows, 0), posterior.cpd, posterior.observed[rows])
    if isinstance(posterior, Gaussian):
        first = Gaussian.of(
            posterior.scope, posterior.mean[rows], posterior._spread[rows], posterior._is_root
        )
        return first.marginal(first.scope[:variables]) if len(first.scope) > variables else first
    return type(posterior)(*[np.asarray(moment)[rows] for moment in posterior])
