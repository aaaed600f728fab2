"""Finds what changed in the workspace where no journal could see it.

A checkpoint is a git tree and a `Manifest` of what git does not record: exact file modes, and the
paths that are *uncovered* (ignored, hidden or too large). The trees are in private repositories
under triode's home (`volumes.py`), whose index lets git read only the files that changed
(`capture.py`). The user's repository is never written. Its packs are borrowed, so that tracked
files need no copy. The difference between two checkpoints goes into a journal (`comparison.py`).
"""
