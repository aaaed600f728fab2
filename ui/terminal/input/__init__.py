"""The composer, and the editable text inside it."""
