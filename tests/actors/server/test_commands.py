import pytest

from triode.actors.server.client import open_client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.commands import TIMED_OUT, CommandExec, CommandOutput, CommandResult
from triode.pipeline.protocol.threads import SandboxPolicy


async def execute(harness, *command, **options):
    async with open_client(harness.caller(), "test") as client:
        return await client.call(CommandExec(command, **options))


async def test_words_and_variables_arrive_as_they_are_and_the_outputs_stay_apart(harness):
    script = 'printf "%s|%s|%s" "$1" "$ODD" "${LANG-unset}"; echo sorry >&2; exit 3'
    env = {"ODD": "'; $(false)", "LANG": None}
    result = await execute(harness, "sh", "-c", script, "sh", "* $HOME", env=env)
    assert result == CommandResult(3, "* $HOME|'; $(false)|unset", "sorry\n")


async def test_the_policy_decides_what_it_may_write(harness):
    refused = await execute(harness, "touch", "no", sandbox_policy=SandboxPolicy("readOnly"))
    allowed = await execute(harness, "touch", "yes")
    assert (refused.exit_code, allowed.exit_code) == (1, 0)
    assert [path.name for path in harness.work.glob("[a-z]*")] == ["yes"]


async def test_a_time_limit_ends_the_whole_tree(harness):
    result = await execute(harness, "sh", "-c", "setsid sleep 99 & sleep 99", timeout_ms=100)
    assert result.exit_code == TIMED_OUT
    assert not harness.processes("sleep")


async def test_past_the_cap_head_and_tail_are_kept(harness):
    result = await execute(harness, "seq", "100000", output_bytes_cap=100)
    assert result.stdout.startswith("1\n2\n") and result.stdout.endswith("100000\n")
    assert len(result.stdout) < 200


async def test_a_stream_says_where_the_cap_cut_it(harness):
    request = CommandExec(("seq", "100000"), output_bytes_cap=5, process_id="p", tty=True)
    async with open_client(harness.caller(), "test") as client:
        assert await client.call(request) == CommandResult(0, "", "")
        outputs = await client.receive()
    assert b"".join(output.delta_base64 for output in outputs) == b"1\r\n2\r"
    assert isinstance(outputs[-1], CommandOutput) and outputs[-1].cap_reached


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        ((), {}, "empty"),
        (("true",), {"env": {"A;B": ""}}, "not the name of a variable"),
        (("true",), {"tty": True}, "processId"),
        (("true",), {"cwd": "missing"}, "does not exist"),
    ],
)
async def test_a_bad_request_names_its_cause(harness, command, options, cause):
    with pytest.raises(TriodeError, match=cause):
        await execute(harness, *command, **options)
