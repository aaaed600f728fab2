"""Signing in with ChatGPT, keeping the tokens valid, and using the plan."""

import json
import subprocess
import threading

import pytest
import trio
from msgspec.structs import replace

from tests.support.chatgpt import ChatGpt, signing_key, visit
from tests.support.embedded import drive
from tests.support.model import ScriptedModel, http_error, stream_error
from tests.support.model.calls import patch, run
from tests.support.official import check_request
from tests.support.rpc import Refused, serving
from tests.support.trees import mode_of
from tests.support.waiting import PATIENCE
from triode.actors.config.load import load_settings
from triode.actors.providers.chatgpt import store, tokens
from triode.actors.providers.chatgpt.login import open_login
from triode.actors.providers.keys import chosen_provider
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.requests import ThreadSettingsUpdate
from triode.pipeline.protocol.settings import ModelList

LIMIT = "subscription_sharing_usage_limit_exceeded"


@pytest.fixture
def chatgpt(harness, model):
    with ChatGpt(model) as server:
        (harness.home / "config.toml").write_text(server.config)
        yield server


async def sign_in(harness, chatgpt, new_account=False):
    async with open_login(load_settings(harness.caller()), new_account) as login:
        login.accept(chatgpt.approve(login.url))
        return await login.finish()


def make_due(harness, **more):
    account = store.read_account(harness.home)
    old = replace(account.tokens, renew_at=0, **more)
    store.save_account(harness.home, replace(account, tokens=old))


async def ask(harness, **overrides):
    async with drive(harness, **overrides) as driver:
        return await driver.turn("Hi.")


def test_the_command_signs_in_through_a_browser_and_out_again(harness, model, chatgpt):
    (browser := harness.folder / "browser").write_text('#!/bin/sh\necho "$1" > "$0.fifo"\n')
    browser.chmod(0o755)
    subprocess.run(["mkfifo", f"{browser}.fifo"], check=True)
    with harness.start("login", "chatgpt", env=harness.env | {"BROWSER": str(browser)}) as login:
        back = chatgpt.approve(browser.with_suffix(".fifo").read_text().strip())
        assert visit(back.replace("state=", "state=x")).status_code == 400
        assert "close this tab" in visit(back).text
        shown, errors = login.communicate(timeout=PATIENCE)
    assert (login.returncode, errors) == (0, "")
    assert "Signed in as me@example.com" in shown and chatgpt.access_token not in shown
    assert mode_of(harness.home / "chatgpt.json") == 0o600
    assert "chatgpt: signed in as me@" in harness.run("login", "status").stdout
    harness.run("logout")
    assert chatgpt.revoked == [chatgpt.refresh_token]
    assert chatgpt.refresh_token not in (harness.home / "chatgpt.json").read_text()


def test_without_a_browser_the_last_address_is_pasted(harness, chatgpt):
    with harness.start("login", "--no-browser", stdin=subprocess.PIPE) as login:
        url = next(line for line in login.stdout if line.startswith("http")).strip()
        print(url, file=login.stdin, flush=True)
        assert "not the address where this sign-in ends" in login.stderr.readline()
        print(f" {chatgpt.approve(url)}\r", file=login.stdin, flush=True)
        assert login.wait(PATIENCE) == 0
    assert store.signed_in(harness.home)


async def test_a_turn_uses_the_plan_and_its_tokens_show_nowhere_else(harness, model, chatgpt):
    await sign_in(harness, chatgpt)
    first = chatgpt.access_token, chatgpt.refresh_token
    make_due(harness)

    def work(seen):
        if seen.outputs:
            return "Done."
        (harness.work / "leak").write_text(f"{chatgpt.access_token} {chatgpt.refresh_token}")
        return [run(f"cat leak {harness.home}/chatgpt.json; env"), patch("*** Add File: a\n+a")]

    model.always(chatgpt.serving(work))
    unsupported = {"gpt-6.2-sol": {"temperature": 1, "max_output_tokens": 99}}
    async with drive(harness, trace=True, models=unsupported, image_generation=True) as driver:
        assert (await driver.turn("Work.")).answer == "Done."
        listed = await driver.call(ModelList())
    assert [each.model for each in listed.data] == ["gpt-6.2-sol", "gpt-5.5"]
    assert any("image_generation" in warning for warning in driver.warnings())
    assert (model.requests[0].body["model"], chatgpt.renewals) == ("gpt-6.2-sol", 1)
    assert (harness.work / "a").exists()
    assert "host_id" not in model.requests[-1].outputs[0]
    check_request(model.requests[-1])
    files = [path for path in harness.home.rglob("*") if path.is_file()]
    texts = [model.requests[-1].raw, *(f.read_bytes() for f in files if f.name != "chatgpt.json")]
    for token in (*first, chatgpt.access_token, chatgpt.refresh_token):
        assert not any(token.encode() in text for text in texts)


async def test_a_thread_moves_between_the_plan_and_a_key_that_share_nothing(
    harness, model, chatgpt
):
    await sign_in(harness, chatgpt)
    model.always(chatgpt.serving("On the plan."))
    with ScriptedModel(run("true"), "With a key.", "Again.") as api:
        harness.env |= {"OPENAI_API_KEY": "sk-a-key", "OPENAI_BASE_URL": api.url}
        async with drive(harness) as driver:
            assert (await driver.turn("Hi.")).answer == "With a key."
            for name, answer in ("chatgpt", "On the plan."), ("openai", "Again."):
                await driver.call(ThreadSettingsUpdate(driver.id, model=f"{name}/gpt-5.5"))
                assert (await driver.turn("Hi.")).answer == answer
    assert {seen.headers["authorization"] for seen in api.requests} == {"Bearer sk-a-key"}
    del harness.env["OPENAI_BASE_URL"]
    assert "In use: chatgpt" in harness.run("login", "status").stdout
    harness.env["CODEX_API_KEY"] = "sk-for-this-run"
    assert chosen_provider(load_settings(harness.caller())) == "openai"


async def test_the_tokens_go_to_no_other_address(harness, chatgpt):
    await sign_in(harness, chatgpt)
    with ScriptedModel() as other, pytest.raises(TriodeError, match="triode login chatgpt"):
        moved = {"model_providers.chatgpt.base_url": other.url, "model_provider": "chatgpt"}
        await ask(harness, **moved)
    assert other.connections == []


async def test_processes_that_start_together_renew_once(harness, model, chatgpt):
    await sign_in(harness, chatgpt)
    make_due(harness)
    model.always(chatgpt.serving("Hello."))
    chatgpt.before_renewal = lambda: threading.Event().wait(0.5)  # So that the others arrive.
    runs = [harness.start("exec", "-s", "danger-full-access", "Hi.") for _ in range(3)]
    assert [each.communicate(timeout=PATIENCE)[0] for each in runs] == ["Hello.\n"] * 3
    assert chatgpt.renewals == 1


async def test_an_interrupt_neither_waits_for_a_renewal_nor_loses_it(harness, model, chatgpt):
    await sign_in(harness, chatgpt)
    reached, go_on = threading.Event(), threading.Event()
    chatgpt.before_renewal = lambda: (reached.set(), go_on.wait(PATIENCE))
    async with drive(harness) as driver:
        make_due(harness)
        await driver.start("Hi.")
        await trio.to_thread.run_sync(reached.wait, PATIENCE)
        assert (await driver.interrupt()).status == "interrupted"
        go_on.set()
    assert chatgpt.renewals == 1
    assert store.read_account(harness.home).tokens.refresh_token == chatgpt.refresh_token


async def test_a_refused_token_is_renewed_and_only_a_final_refusal_signs_out(
    harness, model, chatgpt, monkeypatch
):
    monkeypatch.setattr(tokens, "_RETRY_DELAYS", ())
    await sign_in(harness, chatgpt)
    model.always(chatgpt.serving("Hello."))
    chatgpt.access_token = "another"
    assert (await ask(harness)).answer == "Hello."
    async with drive(harness) as driver:
        chatgpt.failures = [(503, None), (503, None), (400, {"error": "invalid_grant"})]
        make_due(harness)
        assert (await driver.turn("The old token still works.")).answer == "Hello."
        make_due(harness, expires_at=0)
        assert "try again" in (await driver.turn("Hi.")).error.message
        assert "expired or was revoked" in (await driver.turn("Hi.")).error.message
        assert not store.signed_in(harness.home)
        await sign_in(harness, chatgpt)
        assert (await driver.turn("The session need not be restarted.")).answer == "Hello."
    assert chatgpt.clients == ["oaiapp_0"]


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        (http_error(429, code=LIMIT), "chatgpt.com/settings/usage"),
        (stream_error(LIMIT), "chatgpt.com/settings/usage"),
        (stream_error("subscription_sharing_user_not_eligible"), "Plus and Pro"),
    ],
)
async def test_a_plans_limit_ends_the_turn_at_once(harness, model, chatgpt, failure, advice):
    await sign_in(harness, chatgpt)
    model.script(stream_error("subscription_sharing_usage_unavailable"), failure)
    assert advice in (await ask(harness)).error.message
    assert len(model.requests) == 2


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"claims": {"nonce": "other"}}, "another sign-in"),
        ({"claims": {"aud": "other"}}, "Audience"),
        ({"claims": {"iss": "other"}}, "issuer"),
        ({"claims": {"exp": 1}}, "expired"),
        ({"key": "other"}, "Signature"),
        ({"scope": "openid"}, "not allowed to use your plan"),
        ({"failures": [(400, {"error": "invalid_grant"})]}, "Plus and Pro"),
        ({"failures": [(200, {"access_token": 1})]}, "no usable tokens"),
    ],
)
async def test_a_failed_sign_in_keeps_only_the_registration(harness, chatgpt, fault, words):
    good = {name: getattr(chatgpt, name) for name in fault}
    vars(chatgpt).update({"key": signing_key("other")} if "key" in fault else fault)
    with pytest.raises(TriodeError, match=words):
        await sign_in(harness, chatgpt)
    assert not store.signed_in(harness.home)
    vars(chatgpt).update(good)
    await sign_in(harness, chatgpt)
    assert chatgpt.clients == ["oaiapp_0"]
    assert ("prompt" in chatgpt.authorizations[-1]) == ("scope" in fault)


async def test_another_account_must_be_asked_for_and_then_ends_the_first(harness, chatgpt):
    first = await sign_in(harness, chatgpt)
    chatgpt.claims = {"sub": "user-2"}
    with pytest.raises(TriodeError, match="--new-account"):
        await sign_in(harness, chatgpt)
    assert store.read_account(harness.home) == first
    second = await sign_in(harness, chatgpt, new_account=True)
    assert (second.client_id, second.host_id) == ("oaiapp_1", first.host_id)
    assert chatgpt.revoked == [first.tokens.refresh_token]
    chatgpt.failures = [(400, None)]
    assert "may still be valid" in await tokens.log_out(load_settings(harness.caller()))
    assert not store.signed_in(harness.home)


def test_a_client_signs_in_and_out_with_codexs_methods(harness, chatgpt):
    with serving(harness, "stdio") as server:
        rpc = server.client()
        assert rpc.call("account/read") == {"account": None, "requiresOpenaiAuth": True}
        login = rpc.call("account/login/start", type="chatgpt")
        for status in "canceled", "notFound":
            assert rpc.call("account/login/cancel", loginId=login["loginId"]) == {"status": status}
            assert (
                status == "notFound" or not rpc.next("account/login/completed")["params"]["success"]
            )
        login = rpc.call("account/login/start", type="chatgpt")
        visit(chatgpt.approve(login["authUrl"]).replace("code=", "error=access_denied&x="))
        assert "access_denied" in rpc.next("account/login/completed")["params"]["error"]
        visit(chatgpt.approve(rpc.call("account/login/start", type="chatgpt")["authUrl"]))
        assert rpc.next("account/login/completed")["params"]["success"]
        assert rpc.next("account/updated")["params"] == {"authMode": "chatgpt"}
        assert rpc.call("account/login/start", type="apiKey", apiKey="sk-1") == {"type": "apiKey"}
        assert rpc.call("account/read")["account"]["email"] == "me@example.com"
        for left in {"type": "apiKey"}, None:
            rpc.call("account/logout")
            assert rpc.call("account/read")["account"] == left
        with pytest.raises(Refused):  # Another client's tokens are never used.
            rpc.call("account/login/start", type="chatgptAuthTokens", accessToken="theirs")
    assert chatgpt.access_token not in json.dumps(rpc.log)


def test_a_provider_of_the_users_own_may_still_be_named_chatgpt(harness, model):
    (harness.home / "config.toml").write_text(model.config().replace("scripted", "chatgpt"))
    harness.run("login", input="sk-mine")
    assert "chatgpt: the key stored" in harness.run("login", "status").stdout
