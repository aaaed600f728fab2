"""The methods beyond threads and turns, as a client of Codex's calls them, held to its schema."""

import subprocess
import tomllib
from base64 import b64decode, b64encode
from pathlib import Path
from zipfile import ZipFile

import httpx
import msgspec
import pytest

from tests.support.codex import Codex
from tests.support.extensions import hook_file, plugin, skill
from tests.support.mcp import Stub
from tests.support.oauth_server import GuardedServer
from tests.support.rpc import Refused, serving
from tests.support.trees import write
from triode.pipeline.protocol import catalog, unserved
from triode.pipeline.protocol.labels import PINNED

pytestmark = pytest.mark.usefixtures("own_network")

# Fields that need no code: labels for OpenAI's analytics, hints about caches and speed, what Codex
# itself ignores, and what triode does anyway. `Paging` reads the cursor and the limit of any list.
WITHOUT_EFFECT = """
    responsesapiClientMetadata responsesapiClientMetadataPatch parentTurnId rootTurnId turnTrigger
    threadSource serviceName origin source reason installAttemptId mockExperimentalField
    forceReload forceRefetch refreshToken useStateDbOnly deferOutput cancellationToken
    multiAgentMode includeHidden includeAttachedThreads historyMode
    allowProviderModelFallback daybreakProgramPropagationEnrolled deferGoalContinuation
    experimentalDisablePredictionMcp reloadUserConfig installSuggestionPluginNames
    originCallId currentAccountOnly cursor limit realtimeSessionId
    voiceSessionId
"""


def test_each_method_and_each_field_is_served_or_refused(harness):
    whole, served = Codex(harness).schema(), catalog.client_requests()
    explained = set(filter(unserved.reason_for, whole.methods("ClientRequest")))
    assert explained == whole.methods("ClientRequest").keys() - served.keys()
    manual = (Path(__file__).parents[3] / "docs/app-server.md").read_text()
    names = " ".join(unserved.METHODS.values()).split()
    assert [name for name in names if f"`{name}`" not in manual] == []
    for method in served.keys() & whole.methods("ClientRequest"):
        read = {field.encode_name for field in msgspec.structs.fields(served[method])}
        known = {*read, *unserved.FIELDS.get(method, ()), *WITHOUT_EFFECT.split()}
        assert whole.fields(method) <= known, method


def test_they_do_their_work_and_fit_codexs_schema(harness, model):
    model.always("Done.")
    harness.configure(Stub(harness).settings(disabled_tools=["hidden"]))
    with serving(harness, "stdio") as server:
        rpc = server.client()
        for part in (files, settings, providers, threads, plugins, mcp, importing, commands):
            part(harness, rpc)
    assert list(Codex(harness).schema().faults(rpc)) == []


def test_a_hook_learns_that_a_client_has_cleared_the_conversation(harness, model):
    hook = {"matcher": "clear", "hooks": [{"type": "command", "command": "echo Was cleared."}]}
    write(harness.home / "hooks.json", {"hooks": {"SessionStart": [hook]}})
    model.always("Done.")
    with serving(harness, "stdio") as server:
        rpc = server.client()
        for source in ("startup", "clear"):
            thread = rpc.call("thread/start", sessionStartSource=source)["thread"]["id"]
            rpc.call("turn/start", threadId=thread, input=[{"type": "text", "text": "Hi"}])
            rpc.next("turn/completed")
    assert ["Was cleared." in request.text for request in model.requests] == [False, True]


def refused(rpc, why, method, **params):
    with pytest.raises(Refused, match=why):
        rpc.call(method, **params)


def saved(harness):
    return tomllib.loads((harness.home / "config.toml").read_text())


def files(harness, rpc):
    folder, copy = f"{harness.work}/src/deep", f"{harness.work}/copy"
    rpc.call("fs/createDirectory", path=folder)
    rpc.call("fs/watch", watchId="w", path=folder)
    rpc.call("fs/writeFile", path=f"{folder}/Main.py", dataBase64=b64encode(b"\xff\r\n").decode())
    assert f"{folder}/Main.py" in rpc.next("fs/changed")["params"]["changedPaths"]
    rpc.call("fs/unwatch", watchId="w")
    [found] = rpc.call("fuzzyFileSearch", query="dmain", roots=[str(harness.work)])["files"]
    assert (found["path"], found["indices"]) == ("src/deep/Main.py", [4, 9, 10, 11, 12])

    paths = {"sourcePath": f"{harness.work}/src", "destinationPath": copy}
    refused(rpc, "needs `recursive`", "fs/copy", **paths)
    refused(rpc, "into itself", "fs/copy", **paths | {"destinationPath": folder}, recursive=True)
    rpc.call("fs/copy", **paths, recursive=True)
    read = rpc.call("fs/readFile", path=f"{copy}/deep/Main.py")
    assert b64decode(read["dataBase64"]) == b"\xff\r\n"
    assert rpc.call("fs/getMetadata", path=f"{copy}/deep/Main.py")["sizeBytes"] == 3
    assert rpc.call("fs/readDirectory", path=copy)["entries"][0]["isDirectory"]
    refused(rpc, "not empty", "fs/remove", path=copy, recursive=False)
    refused(rpc, "holds your home", "fs/remove", path=str(harness.home))
    refused(rpc, "not absolute", "fs/readFile", path="src")
    rpc.call("fs/remove", path=copy)
    refused(rpc, "No such file", "fs/readDirectory", path=copy)


def settings(harness, rpc):
    def edit(key, value, how="replace"):
        return {"keyPath": key, "value": value, "mergeStrategy": how}

    version = rpc.call("config/read")["origins"]["model"]["version"]
    rpc.call("config/value/write", **edit("undo", {"keep_days": 3}), expectedVersion=version)
    refused(
        rpc, "has changed", "config/value/write", **edit("trace", True), expectedVersion=version
    )
    rpc.call("config/batchWrite", edits=[edit("undo", {"max_file_bytes": 9}, "upsert")])
    for bad in (edit("max_steps", "many"), edit("max_stepz", 1), edit("notice.a", [None])):
        refused(rpc, bad["keyPath"], "config/batchWrite", edits=[edit("undo", None), bad])
    assert saved(harness)["undo"] == {"keep_days": 3, "max_file_bytes": 9}
    rpc.call("config/batchWrite", edits=[edit("run_hooks", True), edit("features.hooks", False)])
    assert saved(harness)["run_hooks"] is False
    rpc.call("config/value/write", **edit("undo", None))
    assert "undo" not in saved(harness)

    thread = rpc.thread(sandbox="read-only")
    skill(harness.folder / "more", "extra", "An extra skill.")
    rpc.call("skills/extraRoots/set", extraRoots=[f"{harness.folder}/more"])
    rpc.call("experimentalFeature/enablement/set", enablement={"shell_tool": False})
    rpc.turn(thread)
    request = harness.model.requests[-1]
    assert "An extra skill." in request.text and "Sandbox: read-only" in request.text
    assert "exec_command" not in [tool.get("name") for tool in request.body["tools"]]
    first = rpc.call("experimentalFeature/list", limit=3)
    rest = rpc.call("experimentalFeature/list", cursor=first["nextCursor"])["data"]
    assert [(each["name"], each["enabled"]) for each in rest] == [
        ("shell_tool", False),
        ("undo", True),
    ]
    for enabled in (False, True, False):
        rpc.call("skills/config/write", name="extra", enabled=enabled)
    assert saved(harness)["skills"]["config"] == [{"name": "extra", "enabled": False}]


def providers(harness, rpc):
    usual = rpc.call("modelProvider/list")["defaultProviderId"]
    assert rpc.call("modelProvider/capabilities/read")["webSearch"]
    gateway = {"type": "customGateway", "baseUrl": "https://example.com/v1", "envKey": "KEY"}
    refused(
        rpc, "usable address", "modelProvider/config/write", settings=gateway | {"baseUrl": "x"}
    )
    id = rpc.call("modelProvider/config/write", settings=gateway)["provider"]["id"]
    change = {"type": "customGateway", "providerId": id, "envKey": None}
    rpc.call("modelProvider/config/write", settings=change)
    assert saved(harness)["model_providers"][id] == {"base_url": "https://example.com/v1"}
    rpc.call("modelProvider/default/set", providerId=id)
    assert rpc.call("modelProvider/list")["defaultProviderId"] == id
    refused(rpc, "Nothing was saved", "modelProvider/default/set", providerId="nobody")
    rpc.call("modelProvider/default/set", providerId=usual)


def threads(harness, rpc):
    def listed(**query):
        return [thread["id"] for thread in rpc.call("thread/list", **query)["data"]]

    [old], (one, two) = listed(), (rpc.thread(), rpc.thread())
    turns = [rpc.turn(thread)["id"] for thread in (one, one, two)]
    section = rpc.call("threadSection/create", name="Later")["section"]["id"]
    rpc.call("threadSection/update", sectionId=section, name="Soon", appearance={"color": "red"})
    assert [each["name"] for each in rpc.call("threadSection/list")["data"]] == ["Pinned", "Soon"]
    rpc.call("thread/section/move", threadId=one, sectionId=section)
    rpc.call("thread/section/move", threadId=two, sectionId=section, beforeThreadId=one)
    assert listed(sectionId=section, sortKey="section_position") == [two, one]
    assert (listed(sectionId=None), listed(sectionId=PINNED.id)) == ([old], [])
    assert listed(sortDirection="asc", excludedThreadIds=[one]) == [old, two]
    described = rpc.call("thread/metadata/update", threadId=one, gitInfo={"branch": "b"})["thread"]
    assert (described["section"]["name"], described["gitInfo"]["branch"]) == ("Soon", "b")
    rpc.call("threadSection/delete", sectionId=section)
    assert len(listed(sectionId=None)) == 3

    request = {"attachmentType": "pull_request", "identityKey": "7"}
    added = [
        rpc.call("thread/attachment/add", threadId=t, payload=1, **request) for t in (one, one, two)
    ]
    assert [each["outcome"] for each in added] == ["created", "existing", "created"]
    rpc.call("thread/attachment/remove", threadId=one, **request)
    assert rpc.call("thread/attachment/list", threadId=one)["data"] == []
    assert rpc.call("thread/attachmentOwner/list", **request)["data"][0]["threadId"] == two
    rpc.call("thread/delete", threadId=two)
    assert two not in (harness.home / "labels.json").read_text()

    fork = rpc.call("thread/fork", threadId=one, beforeTurnId=turns[1])["thread"]
    assert [turn["id"] for turn in fork["turns"]] == turns[:1]
    page = rpc.call("thread/resume", threadId=one, initialTurnsPage={"limit": 1})[
        "initialTurnsPage"
    ]
    assert [turn["id"] for turn in page["data"]] == turns[1:2]
    refused(
        rpc, "does not support toolOutput", "turn/start", threadId=one, toolOutput={"name": "a"}
    )
    review = {"threadId": one, "target": {"type": "uncommittedChanges"}}
    refused(rpc, "delivery", "review/start", delivery="detached", **review)
    refused(rpc, "does not support maxSessions", "externalAgentConfig/detect", maxSessions=1)
    refused(rpc, "OpenAI's own back end", "plugin/share/list")
    report = {"classification": "bug", "savePath": f"{harness.folder}/report.zip", "threadId": one}
    rpc.call("feedback/save", includeLogs=True, **report)
    refused(rpc, "exists", "feedback/save", **report)
    with ZipFile(report["savePath"]) as archive:
        assert f"{one}.jsonl" in archive.namelist()


def plugins(harness, rpc):
    def installed():
        markets = rpc.call("plugin/installed")["marketplaces"]
        return [(each["id"], each["state"]) for market in markets for each in market["plugins"]]

    shop = harness.folder / "shop"
    write(plugin(shop / "kitchen") / "hooks/hooks.json", hook_file("true"))
    listings = [{"name": "kitchen", "source": "./kitchen"}]
    write(shop / ".agents/plugins/marketplace.json", {"name": "shop", "plugins": listings})
    commit = (
        "git init -q . && git add . && git -c user.name=a -c user.email=a@example.com commit -qm a"
    )
    subprocess.run(commit, shell=True, cwd=shop, env=harness.env, check=True)
    rpc.call("marketplace/add", source=f"file://{shop}")
    assert rpc.call("marketplace/upgrade")["selectedMarketplaces"] == ["shop"]
    [market] = rpc.call("plugin/list")["marketplaces"]
    which = {"pluginName": "kitchen", "marketplacePath": market["path"]}
    detail = rpc.call("plugin/read", **which)["plugin"]
    assert [each["name"] for each in detail["skills"]] == ["kitchen:soup"] and detail["hooks"]
    rpc.call("plugin/install", **which)
    assert installed() == [("kitchen@shop", "needs trust")]

    rpc.turn(rpc.thread(), disabledPluginIds=["kitchen@shop"])
    rpc.turn(rpc.thread())
    assert ["Makes soup." in each.text for each in harness.model.requests[-2:]] == [False, True]
    switch = {"keyPath": "plugins.kitchen@shop", "value": {"enabled": False}}
    rpc.call("config/value/write", **switch, mergeStrategy="upsert")
    rpc.call("marketplace/remove", marketplaceName="shop")
    assert installed() == [("kitchen@installed", "off")]
    rpc.call("plugin/reconcile")
    rpc.call("plugin/uninstall", pluginId="kitchen@installed")
    assert installed() == []


def mcp(harness, rpc):
    call = {"threadId": rpc.thread(), "server": "stub"}
    result = {"content": [{"type": "text", "text": "Hi."}], "isError": True}
    rpc.call("config/mcpServer/reload")
    answer = rpc.call("mcpServer/tool/call", tool="reply", arguments={"result": result}, **call)
    assert answer == result | {"structuredContent": None}
    refused(rpc, "switch its tool hidden off", "mcpServer/tool/call", tool="hidden", **call)
    refused(rpc, "needs no sign-in", "mcpServer/oauth/login", name="stub")
    with GuardedServer() as server:
        rpc.call("config/value/write", keyPath="mcp_servers.web.url", value=server.url)
        page = rpc.call("mcpServer/oauth/login", name="web", scopes=["read"])["authorizationUrl"]
        httpx.get(page, follow_redirects=True, trust_env=False)
        assert rpc.next("mcpServer/oauthLogin/completed")["params"]["success"]
        assert server.authorization["scope"] == "read"
        answer = rpc.call("mcpServer/tool/call", tool="whoami", **call | {"server": "web"})
        assert answer["content"][0]["text"] == "you are you"
        assert rpc.call("app/connect/wait", id="web") == rpc.call("app/list")["data"][0]
        assert rpc.call("app/installed", forceRefresh=True)["apps"][0]["callable"]
        assert rpc.call("app/read", appIds=["web"], includeTools=True)["apps"][0]["toolSummaries"]
        rpc.call("config/value/write", keyPath="mcp_servers.web", value=None)


def importing(harness, rpc):
    claude = Path(harness.env["HOME"], ".claude")
    for name in ("wanted", "unwanted"):
        skill(claude / "skills", name)
    [item] = rpc.call("externalAgentConfig/detect", includeHome=True, cwds=["."])["items"]
    item["details"]["skills"].remove({"name": "unwanted"})
    started = rpc.call("externalAgentConfig/import", migrationItems=[item])
    done = rpc.next("externalAgentConfig/import/completed")["params"]
    assert [path.name for path in (harness.home / "skills").iterdir()] == ["wanted"]
    results = done["itemTypeResults"]
    rpc.call("externalAgentConfig/import/recordHistory", providerId="a", itemTypeResults=results)
    past = rpc.call("externalAgentConfig/import/readHistories")["data"]
    assert past[1]["importId"] == started["importId"] == done["importId"]


def commands(harness, rpc):
    def shows(text):
        rpc.next("command/exec/outputDelta", lambda p: text in b64decode(p["deltaBase64"]))

    script, name = ["sh", "-c", "stty size; read _; stty size"], {"processId": "p"}
    running = rpc.ask("command/exec", command=script, tty=True, size={"rows": 5, "cols": 7}, **name)
    shows(b"5 7")
    rpc.call("command/exec/resize", size={"rows": 11, "cols": 13}, **name)
    rpc.call("command/exec/write", deltaBase64="Cg==", **name)
    shows(b"11 13")
    rpc.answer_to(running)
    rpc.call("thread/shellCommand", threadId=rpc.thread(), command="sleep 999", timeoutMs=1)
    assert rpc.end()["status"] == "completed"
