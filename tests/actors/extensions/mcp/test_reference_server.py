"""The protocol's reference server, over both transports."""

import json

import pytest

from tests.support.embedded import drive
from tests.support.mcp import everything, everything_over_http, server_settings
from tests.support.model import call
from triode.pipeline.protocol import extensions
from triode.pipeline.protocol.items import McpToolCall


@pytest.fixture(params=["stdio", "http"])
def connected(request, harness):
    keys = {"required": True, "default_tools_approval_mode": "approve"}
    if request.param == "stdio":
        node, script = everything()
        harness.configure(server_settings("all", command=node, args=[script, "stdio"], **keys))
        yield
    else:
        with everything_over_http() as url:
            harness.configure(server_settings("all", url=url, **keys))
            yield


def found(tool, /, **arguments):
    return call("call_tool", name=tool, arguments=arguments)


async def test_tools_resources_prompts_and_questions(connected, harness, model):
    document = "demo://resource/static/document/features.md"
    model.script(
        call("find_tools", query="sum of two numbers", limit=1),
        [
            found("mcp__all__get_sum", a=2, b=40),
            found("mcp__all__get_sum", a="two"),
            found("list_mcp_resources"),
            found("list_mcp_resource_templates", server="all"),
            found("read_mcp_resource", server="all", uri=document),
            found("list_mcp_prompts"),
            found("get_mcp_prompt", server="all", name="args-prompt", arguments={"city": "Oslo"}),
        ],
        found("mcp__all__trigger_elicitation_request"),
        found("mcp__all__trigger_long_running_operation", duration=600, steps=30_000),
    )
    async with drive(harness) as thread:
        await thread.start("Try them")
        question = await thread.question()
        assert "name" in question.request.requested_schema["properties"]
        question.reply.send(extensions.Elicited("accept", {"name": "Ada"}))
        await thread.next(extensions.McpToolCallProgress)
        assert (await thread.interrupt()).status == "interrupted"

        model.script(found("mcp__all__echo", message="one\u2028two"), "Done.")
        assert (await thread.turn("Still there?")).status == "completed"
        [status] = (await thread.call(extensions.McpServerStatusList(thread.id))).data
        prompt = await thread.call(
            extensions.McpPromptGet("all", "args-prompt", {"city": "Bergen"})
        )
        thread.check_items_are_paired()

    first, last = model.requests[0], model.requests[-1]
    assert not [name for name in last.tools if "mcp" in name] and len(first.raw) < 8000
    search, total, wrong, resources, templates, text, prompts, filled, form, cut, echo = (
        last.outputs
    )
    assert json.loads(search)["name"] == "mcp__all__get_sum"
    assert "42" in total and wrong.startswith("The tool failed")
    assert document in resources and "uriTemplate" in templates and "Features" in text
    assert "args-prompt" in prompts and "Oslo" in filled and "Bergen" in prompt.text
    assert "Ada" in form and cut.startswith("Interrupted") and echo == "Echo: one\u2028two"
    assert [item.status for item in thread.items(McpToolCall)].count("failed") == 2
    assert status.runtime_status == "connected" and "get-sum" in status.tools
    assert status.resources and status.resource_templates and status.prompts
    assert not thread.warnings()
