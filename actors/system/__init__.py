"""Files, processes, streams and trio helpers. It imports no other part of `actors`."""
