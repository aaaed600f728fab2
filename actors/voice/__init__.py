"""Speech, behind the app server. Front ends only record and play.

dictation.py    runs the process that turns speech into text, on this machine
├─ worker.py    that process
├─ weights.py   downloads a Whisper model, and converts it
└─ hints.py     chooses the project's words that Whisper should expect
realtime.py     a spoken conversation with a provider's model, which hands tasks to a thread
"""
