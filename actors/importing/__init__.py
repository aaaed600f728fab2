"""`triode import`: a plan that can be shown before any of it is carried out.

The other agent's files are only read. A step never replaces what the user has, so a second run
adds only what is new.
"""
