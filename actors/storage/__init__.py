"""What triode records in its home: transcripts, their index, the prompt history and the log."""
