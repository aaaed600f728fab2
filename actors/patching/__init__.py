"""Applies patches to real files. Only `locks` imports trio, so the command starts quickly."""

from triode.actors.patching.command import install_apply_patch
from triode.actors.patching.plan import PatchPlan, commit_plan, plan_patch, touched_paths

__all__ = ["PatchPlan", "commit_plan", "install_apply_patch", "plan_patch", "touched_paths"]
