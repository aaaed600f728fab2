import pytest

from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import parse_json


def test_a_fault_is_placed_by_line_and_column():
    text = '{\r\n  "é": 1 "b": 2}'
    with pytest.raises(TriodeError, match=r"\(at line 2, column 10\)\.$"):
        parse_json(text, dict, "bad")
