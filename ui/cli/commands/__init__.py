"""The subcommands. `root.py` lists them, and imports each only when it is run."""
