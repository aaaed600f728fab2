"""Optional features that take part in a session through the points in base.py.

registry.py lists them, in the order in which they are called.
"""
