"""Which reader a file's extension stands for."""

from collections.abc import Callable
from pathlib import Path

from pgmjax.core.errors import FormatError, listing
from pgmjax.io.bif import read_bif
from pgmjax.io.source import FilePath, Source, is_gzipped, read_source
from pgmjax.io.uai import read_uai
from pgmjax.models.bayesian import BayesianNetwork
from pgmjax.models.markov import MarkovNetwork

_READERS: dict[str, Callable[[Source], BayesianNetwork | MarkovNetwork]] = {
    ".bif": read_bif,
    ".uai": read_uai,
}


def extension(path: FilePath) -> str:
    """The extension that tells a file's format, in lower case: ".bif" for "Alarm.BIF.gz"."""
    return Path(Path(path).stem if is_gzipped(path) else path).suffix.lower()


def load(path: FilePath) -> BayesianNetwork | MarkovNetwork:
    """The model in a `.bif` or `.uai` file, which may be gzipped (`.bif.gz`).

    A file is read whole or not at all: a `FormatError` gives the line and the cause.
    """
    reader = _READERS.get(extension(path))
    if reader is None:
        raise FormatError(
            f"{path}: the extension must name a model format that pgmjax reads ({listing(_READERS)}), "
            "with .gz after it if the file is gzipped"
        )
    return reader(read_source(path))
