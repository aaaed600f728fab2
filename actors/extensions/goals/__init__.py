"""Goals: `keeper.py` keeps a thread at one, and `watched.py` watches the tests of its check."""
