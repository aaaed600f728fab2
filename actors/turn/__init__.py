"""One turn, in reading order:

resources     the parts of the session that a turn uses
setup         resolves the turn's configuration, and applies it to the session
turn          the state of a running turn
loop          the steps, and the turn's beginning and end
response      follows one response, and hands its calls to the tool pool
inbox         input that waits for the next step
screening     shows prompt hooks the user's words that are no turn's input
auto_review   has a model answer approval requests in the user's place
rewind        undo, redo, rewinds, and recovery after a crash
"""
