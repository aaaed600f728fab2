"""Ranks texts against a query: by their words (BM25), and with the extra `memory` by meaning too.

Tools, skills, notes and past threads are all ranked this way. pipeline/search.py joins the scores.
"""
