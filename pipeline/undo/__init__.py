"""What undo works out without touching a file. `actors/undo` explains how it fits together."""
