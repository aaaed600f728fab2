"""The signals that ask a program to end, which differ between systems."""

import signal
import sys

if sys.platform == "win32":
    ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
else:
    ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
