from triode.pipeline.protocol.extensions import WholeThread
from triode.pipeline.protocol.items import CommandAction, CommandExecution
from triode.pipeline.protocol.threads import Thread, Turn
from triode.ui.acp.updates import verbatim
from triode.ui.export import as_markdown

OUTPUT = "``\x1b[0m`\n# Not a heading"


def test_an_escape_between_backticks_does_not_end_an_exported_block():
    ran = CommandExecution("c", "cat", "/", (CommandAction("cat"),), aggregated_output=OUTPUT)
    thread = Thread("t", "t", "/", "cli", "0", 0, 0, turns=(Turn("1", "completed", (ran,)),))
    assert "````console\n$ cat\n```\n# Not a heading\n````" in as_markdown(WholeThread(thread))


def test_an_escape_between_backticks_does_not_end_an_editors_block():
    assert verbatim(OUTPUT)["content"]["text"] == "````\n```\n# Not a heading\n````"
