"""Undo: records what a turn does to files, and reverses exactly that.

A turn that writes has one *journal*, a folder under triode's home with a log of its changes and the
content that they replaced (`store.py`). The sandbox's listener writes it for commands and hooks,
and triode for patches (`recorder.py`). Where neither can see, two checkpoints find what changed,
and that is logged with its author unknown (`checkpoints/`). At the turn's end the journal gets the
turn's diff, and what a later merge will need (`conclusion.py`).

Undo reads the log as a list of steps (`pipeline/undo/`), and takes them backwards through the files
as they are now (`restore.py`). It writes a journal of its own as it goes (`disk.py`), and redo is
the undo of that one. Each journal also notes the steps that it has dealt with, so an undo that was
killed or left something goes on where it stopped.

The transcript only names the journals, and gives their order (`actors/turn/rewind.py`).
"""
