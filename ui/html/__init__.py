"""A thread's items as HTML, for the batch report and the app.

The markup has no inline style or script and loads nothing, so it suits a strict content security
policy. Text from a user, a model or a tool stays text.
"""
