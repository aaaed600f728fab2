"""Dialogs: the widgets, and the questions that are built from them."""
