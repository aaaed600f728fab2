import re
import tomllib
from pathlib import Path

import msgspec

from triode.actors.config.rules import load_rules
from triode.pipeline.config.keys import alternatives, fields_of, leaves
from triode.pipeline.config.schema import Config

DOCS = Path(__file__).parents[3] / "docs"
PAGE = (DOCS / "configuration.md").read_text()


def is_struct(kind):
    return any(hasattr(plain, "__struct_fields__") for plain in alternatives(kind))


def keys_of(kind, above=()):
    inner = fields_of(kind)
    if not (is_struct(kind) or is_struct(inner.get("*"))):
        return [".".join(above)]
    return [key for name in inner for key in keys_of(inner[name], (*above, name))]


def documented():
    """Each key of the tables, and the text of its default."""
    table = ""
    for line in PAGE.partition("\n## Coming from Codex")[0].splitlines():
        if line.startswith("##"):
            heading = re.search(r"`\[(\w+)\.", line)
            table = f"{heading[1]}.*." if heading else ""
        elif row := re.match(r"\| `([\w.]+)` \|(.*?)\|", line):
            yield table + re.sub("PATH|NAME", "*", row[1]), row[2].strip()


def test_the_manual_lists_every_key_and_no_other():
    assert sorted(dict(documented())) == sorted(keys_of(Config))


def test_the_manual_states_the_real_defaults():
    stated = dict(documented())
    for key, value in leaves(msgspec.json.decode(msgspec.json.encode(Config()))):
        assert tomllib.loads(f"v = {stated['.'.join(key)].strip('`')}")["v"] == value, key


def test_the_manuals_files_load(config_dirs):
    config, requirements = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
    config_dirs.write(config_dirs.config, config)
    config_dirs.write(config_dirs.system / "requirements.toml", requirements)
    assert config_dirs.load().warnings == ()


def test_the_manuals_rules_do_what_it_says(config_dirs):
    page = (DOCS / "approvals.md").read_text()
    config_dirs.write(
        config_dirs.home / "rules/a.rules", re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    )
    rules = load_rules(config_dirs.load())
    rows = re.findall(r"^\| (`.*) \| (allow|no rule|forbidden|prompt)\b", page, re.MULTILINE)
    assert len(rows) == 5
    for scripts, result in rows:
        for script in re.findall("`(.*?)`", scripts.replace("\\|", "|")):
            assert (rules.judge(script).decision or "no rule") == result, script
