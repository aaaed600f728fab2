from hypothesis import given
from hypothesis import strategies as st

from tests.support.terminal import pasted
from triode.ui.terminal.device.keys import KeyDecoder, Paste


def decoded(*reads):
    """The keys, if each read comes within the decoder's patience."""
    decoder, keys = KeyDecoder(lambda sequence: [f"<{sequence}>"]), []
    for data in reads:
        decoder.feed(data)
        if not decoder.timeout:
            keys += decoder.take()
    return keys + decoder.take()


@given(st.sets(st.integers(1, 40)))
def test_a_bracketed_paste_is_one_paste_however_it_is_split(cuts):
    data = (pasted("one\r山川\r\n\x1b[Athree\x03") + "\r").encode()
    edges = [0, *sorted(cuts), None]
    reads = (data[edges[at] : edges[at + 1]] for at in range(len(cuts) + 1))
    assert decoded(*reads) == [Paste("one\n山川\n\x1b[Athree\x03"), "enter"]


def test_a_burst_of_lines_is_a_paste_up_to_its_last_line_break():
    assert decoded(b"one\r", b"two\rthree\r") == [Paste("one\ntwo\nthree\n")]


def test_keys_that_bunch_up_keep_their_enter_but_hold_no_shortcut():
    assert decoded(b"/mo\t\x1b[Dy\r") == [Paste("/mo"), "tab", "<\x1b[D>", Paste("y"), "enter"]


def test_a_typed_letter_waits_for_nothing():
    decoder = KeyDecoder(list)
    decoder.feed(b"a")
    assert decoder.timeout == 0
