"""Refuses edits to generated files, and tells the model what to do instead."""

import json
import sys
from pathlib import Path

file = Path(json.load(sys.stdin)["tool_input"]["file_path"])
if file.is_file() and b"DO NOT EDIT" in file.read_bytes()[:500]:
    print(f"{file.name} is generated. Change its source, and generate it again.", file=sys.stderr)
    sys.exit(2)  # This code blocks the call, and the model reads standard error.
