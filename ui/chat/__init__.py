"""A thread as a person works in it. The terminal and the app both build on this.

What the user enters travels router → outbox or a slash command → server, and what comes back is
applied to the `Chat`. frontend.py has what these need of the front end that shows them.
"""
