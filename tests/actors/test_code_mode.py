"""Scripts in the real engine, which call real tools."""

import json
import re

from PIL import Image

from tests.support.embedded import drive
from tests.support.mcp import Stub
from tests.support.model import call, freeform
from triode.pipeline.protocol import items
from triode.pipeline.protocol.questions import Approval

MODEL = "gpt-6.3-astra"
KEY = "ghp_" + "k9Xw2mQ7vLp4Rt8ZaB3cD5eF6gH1jK0nM2pQ"


def cell(source):
    return freeform("exec", source)


def results(model):
    """Each result's status, without its first word, and its output."""
    pattern = r"Script (.*)\n((?s:.*))"
    found = ((text, re.fullmatch(pattern, text)) for text in model.requests[-1].outputs)
    return [match.groups() if match else text for text, match in found]


async def run(harness, *replies, **overrides):
    harness.model.script(*replies, "done")
    async with drive(harness, **{"model": MODEL} | overrides) as thread:
        assert (await thread.turn("go")).status == "completed"
        thread.check_items_are_paired()
    assert not harness.model.rejections
    harness.thread = thread
    return results(harness.model)


async def test_a_script_calls_tools_and_only_its_output_joins_the_history(harness, model):
    (harness.work / "key").write_text(KEY)
    source = r"""
        const sh = (cmd) => tools.exec_command({cmd});
        text(await tools.apply_patch("*** Begin Patch\n*** Add File: a.py\n+def f(:\n*** End Patch"));
        const [a, b] = await Promise.all([sh("until [ -e b ]; do sleep .01; done"), sh("touch b; echo x; exit 3")]);
        text([a.output, a.exit_code, b.output, b.exit_code]);
        text([...(await sh("cat key")).output].reverse().slice(-10).join(""));
        await tools.exec({input: "1"}).catch((reason) => text(reason.slice(0, 19)));
    """  # noqa: E501
    ((status, output),) = await run(harness, cell(source))
    assert status == "completed"
    assert output.split("\n")[1:] == [
        "a.py:1: invalid syntax",
        "{}",
        '["",0,"x\\n",3]',
        ":detcader[",
        "Unknown tool 'exec'",
    ]
    assert [c.name for c in model.requests[-1].calls] == ["exec"]
    assert len(harness.thread.items(items.CommandExecution)) == 3
    assert len(harness.thread.items(items.FileChange)) == 1


async def test_the_result_of_a_command_is_printed_without_escapes(harness):
    source = r"""
        const sh = (cmd) => tools.exec_command({cmd});
        const quoted = await sh(`echo '"a"'; printf b; exit 3`);
        text(quoted);
        text(await Promise.allSettled([sh("echo c"), sh("true")]));
        text(await tools.exec_command({cmd: "sleep 100", yield_time_ms: 1}));
        text(JSON.stringify(quoted).slice(0, 19));
        text(Object.assign(quoted, {output: "", wall_time_seconds: 0, own: 1}));
        text([]);
    """
    ((_, output),) = await run(harness, cell(source))
    assert output.split("\n") == [
        *('"a"', "b", "[exit code 3]", "c", "[exit code 0]", "[exit code 0]"),
        "[still running with session ID 1]",
        r'{"output":"\"a\"\nb',
        '{"output":"","wall_time_seconds":0,"exit_code":3,"own":1}',
        "[]",
    ]


SCRIPTS = {
    "store('k', {a: [1]}); globalThis.x = 1; text('kept'); \nnull.x": (
        "failed",
        "kept\nScript error: TypeError: cannot read property 'x' of null (line 2)",
    ),
    "text([load('k'), load('none'), typeof x, typeof send, typeof std])": (
        "completed",
        '[{"a":[1]},null,"undefined","undefined","undefined"]',
    ),
    "setTimeout(() => text('late'), 1e5); await new Promise(r => setTimeout(r, 5)); text(1)": (
        "completed",
        "1",
    ),
    "try { exit() } catch {} text('after'); tools.exec_command({cmd: 'touch no'})": (
        "completed",
        "",
    ),
    "await new Promise(() => {})": (
        "failed",
        "Script error: It awaits a promise that nothing can settle.",
    ),
    "text('\\ud800'); await stream_settled([Promise.reject(2)], text)": (
        "completed",
        '\ufffd\n{"index":0,"status":"rejected","reason":2}',
    ),
    "tools.read_file({}); await tools.update_plan({plan: []})": (
        "completed",
        "[read_file was not awaited, and failed: Invalid arguments: Object missing required field "
        "`file_path`. The parameters are: file_path, offset, limit, symbol, outline.]",
    ),
    "image('https://example.com/a.png')": (
        "failed",
        "Script error: TypeError: image() takes a data: URL or an image (line 1)",
    ),
}


async def test_the_globals_of_a_script(harness):
    assert await run(harness, [*map(cell, SCRIPTS)]) == [*SCRIPTS.values()]


async def test_a_bad_script_fails_alone(harness):
    scripts = {
        "text(": "SyntaxError",
        "(function f() { f() })()": "stack size",
        "const a = []; for (;;) a.push(new Uint8Array(2 ** 26))": "out of memory",
        "image('data:image/png;base64,AAAA')": "image",
        "store('k', 'x'.repeat(2 ** 24))": "at most",
    }
    *failures, pragma, last = await run(
        harness, [*map(cell, [*scripts, '// @exec: {"wait": 1}\n', "text(1)"])]
    )
    for (status, output), cause in zip(failures, scripts.values(), strict=True):
        assert status == "failed" and cause in output
    assert "@exec line is not valid" in pragma and last == ("completed", "1")


async def test_a_cell_outlasts_its_call_and_can_be_ended(harness, model):
    waiting = "await tools.exec_command({cmd: 'until [ -e go ]; do sleep .01; done'})"
    assert await run(
        harness,
        cell(f"text(1); yield_control(); {waiting}; notify('there'); text(2)"),
        cell('// @exec: {"yield_time_ms": 0}\nfor (;;);'),
        [call("exec_command", cmd="touch go"), call("wait", cell_id="1")],
        call("wait", cell_id="2", terminate=True),
        call("wait", cell_id="2"),
    ) == [
        ("running with cell ID 1", "1"),
        ("running with cell ID 2", ""),
        "The command succeeded.",
        ("completed", "2"),
        ("terminated", ""),
        "There is no cell 2; a cell ends with its turn at the latest. The cells are: none.",
    ]
    assert "Cell 1: there" in model.requests[-1].text


async def test_commands_end_with_their_cell_unless_they_are_jobs(harness):
    start = """
        tools.exec_command({cmd: "touch began; sleep 100", yield_time_ms: 1e5});
        await tools.exec_command({cmd: "until [ -e began ]; do sleep .01; done"});
        store("job", (await tools.exec_command({cmd: "cat", tty: true, yield_time_ms: 1})).session_id);
    """  # noqa: E501
    end = "text((await tools.write_stdin({session_id: load('job'), chars: '\\x03'})).exit_code)"
    (_, first), second = await run(harness, cell(start), cell(end))
    assert "stopped its calls of exec_command" in first and second == ("completed", "130")
    (stopped,) = (i for i in harness.thread.items(items.CommandExecution) if "100" in i.command)
    assert stopped.status == "failed"


async def test_an_interrupt_kills_the_script_and_keeps_its_output(harness, model):
    source = "text('so far'); tools.exec_command({cmd: 'echo began; sleep 100'}); for (;;);"
    model.script(cell(source), "done")
    async with drive(harness, model=MODEL) as thread:
        await thread.start("go")
        await thread.output("began")
        assert (await thread.interrupt()).status == "interrupted"
        await thread.turn("again")
        thread.check_items_are_paired()
    ((status, output),) = results(model)
    assert status == "terminated" and output.startswith("so far\n")


async def test_a_nested_call_is_hooked_and_approved(harness, model):
    guard = {"matcher": "Bash", "hooks": [{"command": "! grep -q 'touch [n]o' || exit 2"}]}
    (harness.home / "hooks.json").write_text(json.dumps({"hooks": {"PreToolUse": [guard]}}))
    source = """
        for (const cmd of ["touch no", "touch refused"])
            await tools.exec_command({cmd}).catch((reason) => text(typeof reason));
    """
    model.script(cell(source), "done")
    async with drive(harness, model=MODEL, approval_policy="untrusted") as thread:
        await thread.start("go")
        question = await thread.question()
        assert "touch refused" in question.request.command
        question.reply.send(Approval("decline"))
        await thread.end()
    assert results(model) == [("completed", "string\nstring")]
    assert not {"no", "refused"} & {path.name for path in harness.work.iterdir()}


async def test_any_model_can_script_the_tools_of_a_server(harness, model):
    Image.new("RGB", (2, 2)).save(harness.work / "a.png")
    harness.configure(Stub(harness).settings(default_tools_approval_mode="approve"), "chat")
    source = f"""
        const [{{name, description}}] = ALL_TOOLS.filter((tool) => /stub.*reply/.test(tool.name));
        text(description.includes(name + "("));
        const result = {{content: [], structuredContent: {{key: "{KEY}"}}}};
        text((await tools[name]({{result}})).structuredContent.key.slice(0, 10));
        image(await tools.view_image({{path: "a.png"}}));
    """
    found = await run(harness, call("exec", input=source), model="scripted", code_mode=True)
    assert found[0][1].startswith("true\n[redacted:") and len(model.requests[-1].images) == 1


async def test_a_repeated_script_is_a_loop_however_long_it_takes(harness, model):
    model.script(*[cell("text(await tools.exec_command({cmd: 'false'}))")] * 10)
    async with drive(harness, model=MODEL) as thread:
        assert "repeated the same exec call" in (await thread.turn("go")).error.message


async def test_a_script_gets_whole_output_and_the_model_gets_it_folded_or_cut(harness, model):
    (harness.work / "test.sh").write_text("seq -f 'test t%g ... ok' 5000; echo '\"é\" failed'")
    source = r"""
        const sh = (cmd) => tools.exec_command({cmd});
        const [numbers, log] = [await sh("seq 100000"), await sh("sh test.sh")];
        text([numbers.output, log.output].map((output) => output.split("\n").length));
        text(log.output.trim());
        text({...log});
        text(numbers.output);
    """
    ((_, output),) = await run(harness, cell(source))
    assert output.startswith("[100001,5002]\n[lines 1-4999 folded: passing tests]\n")
    assert '{"output":"[lines 1-4999 folded' in output
    assert " truncated; the full output is in " in output and len(output) < 41_000
    shown = harness.thread.items(items.CommandExecution)
    assert all(len(item.aggregated_output) < 41_000 for item in shown)


async def test_a_headless_script_is_not_told_of_a_tool_that_asks(harness, model):
    source = 'text("request_user_input" in tools)'
    assert await run(harness, cell(source), headless=True) == [("completed", "false")]
