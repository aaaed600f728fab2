"""The parts of the turn controller, each of which builds on those before it:

configuration   whose settings the thread has, and applying them
scheduler       the one turn that runs, and which turn follows it
inputs          the user's messages, and interrupts
tasks           turns that begin with no message, such as a compaction or a merge
"""
