"""Excerpts, definitions and syntax errors."""

from pathlib import PurePath

import pytest

from triode.pipeline.errors import TriodeError
from triode.pipeline.reading import ReadFile, excerpt
from triode.pipeline.redaction import Redactor
from triode.pipeline.syntax import definitions_in, new_syntax_error


def read(data, name="a.py", max_bytes=10_000, **asked):
    return excerpt(data, ReadFile(name, **asked), Redactor(lambda: b"key"), max_bytes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, ending):
    data = "class A:\n    def f(é):\f\n        pass\n".replace("\n", ending).encode(encoding)
    assert read(data, limit=1) == "1\tclass A:"
    assert read(data, symbol="A.f") == read(data, offset=2) == "2\t    def f(é):\f\n3\t        pass"


def test_a_test_in_javascript_is_a_definition_under_its_title():
    data = b"""describe("cart", () => {
  it.only('adds 1.5', async () => {
    const x = load("a", () => 1);
  });
});
/a/.test("a");
"""
    outline = "1-5\tdescribe(\"cart\", () =>\n2-4\t  it.only('adds 1.5', async () =>"
    assert read(data, "a.test.ts", outline=True) == outline
    assert read(data, "a.js", symbol="adds 1.5") == read(data, offset=2, limit=3)


def test_a_long_file_says_where_to_go_on():
    data = b"".join(b"line %d\n" % number for number in range(1, 1001))
    *lines, last = read(data, max_bytes=5000, offset=10).split("\n")
    end = 10 + len(lines)
    assert lines == [f"{number}\tline {number}" for number in range(10, end)]
    assert last == f"[The file has 1000 lines. Go on with offset {end}.]"


def test_no_cut_shows_part_of_a_secret():
    body = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj"
    key = (
        "-----BEGIN PRIVATE" + f" KEY-----\n{body}\n{body[::-1]}\n-----END PRIVATE KEY-----\nend\n"
    )
    assert read(key.encode(), offset=3, limit=1).startswith("3\t[redacted:")
    assert read(key.encode()).endswith("\n5\tend")
    line = "x" * 1980 + " ghp_" + "k9Xw2mQ7vLp4Rt8ZaB3cD5eF6gH1jK0nM2pQ"
    assert "k9X" not in read(line.encode())


@pytest.mark.parametrize(
    ("data", "asked", "cause"),
    [
        (b"\0\1", {}, "not text"),
        (b"a\n", {"offset": 3}, "ends at line 1"),
        (
            b"def f():\n  pass",
            {"symbol": "g"},
            r"no definition of g. The file has:\n1-2\tdef f\(\)",
        ),
        (b"a", {"name": "a.txt", "outline": True}, "known only in .py"),
    ],
)
def test_a_read_that_cannot_work_says_why(data, asked, cause):
    with pytest.raises(TriodeError, match=cause):
        read(data, **asked)


LONG = "a = 1\n" * 50
SOURCES = {
    "a.py": (
        "N = 1  # One\n# Why\n@d\nclass A:\n  def f(s):\n    x = 1\n",
        "N 1-1, A 2-6, A.f 5-6",
    ),
    "a.js": (
        "/** Doc */\nexport const f = () => {\n let x;\n};\nclass A { m() {} }\n",
        "f 1-4, A 5-5, A.m 5-5",
    ),
    "a.ts": (
        "interface I {\n m(): void\n}\ntype T = 1;\nenum E {}\n",
        "I 1-3, I.m 2-2, T 4-4, E 5-5",
    ),
    "a.tsx": ("function C() {\n return <a/>\n}\n", "C 1-3"),
    "a.go": ("package a\n// Doc\ntype S struct{}\nfunc (s *S[T]) M() {\n}\n", "S 2-3, S.M 4-5"),
    "a.rs": (
        "/// Doc\n#[a]\nstruct S;\nimpl<T> D for S<T> {\n fn m() {}\n}\n",
        "S 1-3, S 4-6, S.m 5-5",
    ),
    "A.java": ("class A {\n @B\n int m() { int x; }\n}\n", "A 1-4, A.m 2-3"),
    "a.c": ("struct s { int a; };\nstruct s *f(struct s v)\n{\n}\n", "s 1-1, f 2-4"),
    "a.sh": ("f() {\n :\n}\n", "f 1-3"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_the_definitions_of_each_language(name):
    source, expected = SOURCES[name]
    found = definitions_in(name, source.encode())
    assert ", ".join(f"{'.'.join(d.path)} {d.first}-{d.last}" for d in found) == expected
    assert new_syntax_error(PurePath(name), None, b"\xef\xbb\xbf" + source.encode()) is None


@pytest.mark.parametrize(
    ("name", "old", "new", "line"),
    [
        ("a.py", "", "if a:\n  b\n c\n", 3),
        ("a.py", "", "a = 1\nprint 'a'\n", 2),
        ("a.py", "", "type A = int\ndef f[T](a: T): f'{a['b']}'\n", None),
        ("a.py", "type A = int\n", "type A = int\nb = (1 1)\n", 2),
        ("a.py", "a = (1 1)\n", "b = 2\na = (1 1)\n", None),
        ("a.py", "", "a = '\\d'\n", None),
        ("a.py", "", "a = " + "-" * 100_000 + "1", None),
        ("a.py", LONG + "b = 1\n" + LONG, LONG + "b = (\n" + LONG, 51),
        ("a.py", '"""\n'.join([LONG] * 3), f'{LONG}{LONG}"""\n{LONG}', 101),
        ("a.ts", "let a = 1;\n", "let a = 1;\nf(a;\n", 2),
        ("a.js", "f(a;\n", "let b;\nf(a;\n", None),
        ("a.go", "package a\n", "package a\nfunc f() { g( }\n", 2),
        ("a.json", "{}", '{\n"a": 1 2}', 2),
        ("tsconfig.json", "{}", "// Why\n{}", None),
        ("a.toml", "", "a = 1\na = 2\n", 2),
        ("a.yml", "", "a: !Ref b\nc: d: e\n", 2),
        ("a.yml", "", "{{- if .a }}\nb: 1\n{{- end }}\n", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_only_a_new_syntax_error_is_found(name, old, new, line):
    problem = new_syntax_error(PurePath(name), old.encode(), new.encode())
    assert (problem and problem.line) == line


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("a.tsx", '<a href="?a=1&b=2">Terms & conditions {a && b} &amp;</a>'),
        ("a.js", 'export {a} from "a.json" with {type: "json"}; a &= 1'),
        ("a.ts", 'export type * from "a"; let a: import("a").B[] & C = sql<D>`x`'),
        ("a.ts", "interface A<in out T, out U> {}"),
        ("a.go", "package a\nvar a, b, c = new(42), new(f(1)), new(struct{})"),
        ("a.rs", 'unsafe extern "C" { pub safe fn a(); }'),
        ("A.java", "import module a.b; class A { A() { if (o instanceof B.C(int x)) super(x); } }"),
    ],
)
def test_valid_code_that_a_grammar_lacks_is_no_error(name, source):
    assert new_syntax_error(PurePath(name), None, f"{source}\n".encode()) is None
    assert new_syntax_error(PurePath(name), None, f"{source}\n}}\n".encode())


def test_an_outline_gives_a_line_with_two_definitions_once():
    assert read(b"class A { m() {} }", "a.ts", outline=True) == "1-1\tclass A { m() {} }"
