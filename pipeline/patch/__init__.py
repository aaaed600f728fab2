"""The patch format: parsing, matching and rewriting, all on data in memory."""

from triode.pipeline.patch.parser import (
    GRAMMAR,
    Add,
    Delete,
    Operation,
    Patch,
    PatchError,
    PatchParser,
    Update,
    heredoc_patch,
    parse_patch,
)
from triode.pipeline.patch.rewrite import diff_stats

__all__ = [
    "GRAMMAR",
    "Add",
    "Delete",
    "Operation",
    "Patch",
    "PatchError",
    "PatchParser",
    "Update",
    "diff_stats",
    "heredoc_patch",
    "parse_patch",
]
