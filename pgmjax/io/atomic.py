"""Writing a file so that a failure leaves what was there."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from pgmjax.core.errors import Error
from pgmjax.io.source import FilePath


@contextmanager
def replacing(path: FilePath) -> Iterator[TextIO]:
    """A stream whose text takes the file's place once the block ends without an error."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # A device or a pipe has no contents to lose, and must stay what it is.
            with open(path, "w", encoding="utf-8", newline="") as stream:
                yield stream
        else:
            with _beside(Path(os.path.realpath(path))) as stream:
                yield stream
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _beside(target: Path) -> Iterator[TextIO]:
    # A rename is atomic only within one file system.
    draft = target.with_name(f".pgmjax-{secrets.token_hex(6)}.part")
    try:
        with open(draft, "x", encoding="utf-8", newline="") as stream:
            if target.exists():
                shutil.copymode(target, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
