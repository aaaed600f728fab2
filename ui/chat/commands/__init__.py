"""Slash commands, in groups that need the same parts. `table.py` lists them all."""
