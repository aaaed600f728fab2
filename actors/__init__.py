"""The code that does I/O: six actors at the top level, and what they use in the folders."""
