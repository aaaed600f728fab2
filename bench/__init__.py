"""Benchmarks that drive triode, Codex and pi from outside. See README.md."""
