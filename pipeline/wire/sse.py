"""Server-sent events: bytes in, the data of each whole event out."""

MAX_EVENT_BYTES = 32 * 2**20
_BOM = b"\xef\xbb\xbf"


class EventSplitter:
    """Frames on bytes, so a split character or a U+2028 inside an event changes nothing.

    An event that outgrows the limit comes out at once as more bytes than the limit, which the
    parser refuses. Nothing comes after it.
    """

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()
        self._size = 0  # Of all the event's lines so far, whatever their fields.
        self._after_cr = False
        self._gave_up = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if self._gave_up:
            return []
        events = []
        data = self._data
        for line in self._whole_lines(chunk):
            if line:
                self._size += len(line) + 1
                if line.startswith((b"data:", _BOM + b"data:")):
                    data += line.partition(b":")[2] + b"\n"
            else:
                if event := bytes(data).strip():
                    events.append(event)
                data.clear()
                self._size = 0
        if self._size + len(self._line) > MAX_EVENT_BYTES:
            self._gave_up = True
            events.append(bytes(MAX_EVENT_BYTES + 1))
        return events

    def end(self) -> list[bytes]:
        """The last event, if the server left off its blank line."""
        return self.feed(b"\r\n\n")

    def _whole_lines(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        return lines
