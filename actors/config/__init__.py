"""Reads and edits what configures a thread: settings, trust, rules, hooks, plugins and secrets."""
