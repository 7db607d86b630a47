"""Reading models, evidence and cases from files."""

from pgmjax.io.formats import load as load
from pgmjax.io.uai_questions import read_uai_evidence as read_uai_evidence
from pgmjax.io.uai_questions import read_uai_query as read_uai_query

__all__ = ["load", "read_uai_evidence", "read_uai_query"]
