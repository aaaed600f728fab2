import json

import pytest

from triode.pipeline.config.schema import Provider
from triode.pipeline.wire.faults import RetryPolicy, from_response, jittered

NO_FREE_QUOTA = "Quota exceeded for metric: a.example/free_tier_requests, limit: 0, model: pro"


def fault(status, message="", headers=None, **fields):
    body = json.dumps({"error": {"message": message, **fields}}).encode()
    return from_response(status, headers or {}, body, now=0)


@pytest.mark.parametrize(
    ("message", "window"),
    [
        ("request (9031 tokens) exceeds the available context size (8192 tokens)", 8192),
        ("This model's maximum context length is 32768 tokens. However, you asked", 32768),
        ("prompt is too long: 210000 tokens > 200000 maximum", 200000),
        ("The input token count (9) exceeds the maximum number of tokens allowed (8).", 8),
        ("The number of tokens to keep is greater than the context length", None),
        ("Your input exceeds the context window of this model.", None),
        ("Input tokens exceed the configured limit of 272000 tokens.", 272000),
        ("This model's maximum prompt length is 131072 but the request contains", 131072),
        ("The input token count is 106244 but model only supports up to 65536.", 65536),
        ("The input (9 tokens) is longer than the model's context length (8 tokens).", 8),
        ("Prompt contains 9 tokens, too large for model with 8 maximum context length", 8),
        ("Input is too long for requested model.", None),
        ("Please reduce the length of the messages or completion.", None),
    ],
)
def test_each_servers_overflow_is_recognised(message, window):
    found = fault(400, message)
    assert (found.kind, found.window, found.transient) == ("overflow", window, False)


@pytest.mark.parametrize(
    ("found", "kind"),
    [
        (fault(429, code="insufficient_quota"), "quota"),
        (fault(400, "Your credit balance is too low"), "quota"),
        (fault(400, "You have reached your specified workspace API usage limits."), "quota"),
        (fault(429, "You have reached your API usage limits: your organization"), "quota"),
        (fault(402, "Insufficient Balance"), "quota"),
        (fault(429, "You exceeded your current quota. Please retry in 3s."), "rate"),
        (fault(400, "API key not valid. Please pass a valid API key."), "auth"),
        (fault(403), "auth"),
        (fault(429, NO_FREE_QUOTA), "quota"),
        (fault(429, NO_FREE_QUOTA.replace("limit: 0", "limit: 20")), "rate"),
        (fault(429, details={"error_code": "enforced_spend_limit_reached"}), "quota"),
        (fault(400, "Incorrect API key provided: xa***."), "auth"),
        (fault(400, "Failed to call a function.", code="tool_use_failed"), "server"),
        (fault(200, code="image_too_large"), "request"),
        (fault(200, code="empty_image_file"), "request"),
        (fault(200, code="data_residency_mismatch"), "request"),
        (fault(400, code="cyber_policy"), "refusal"),
        (fault(408), "server"),
        (fault(503, code="server_is_overloaded"), "server"),
        (fault(500, "Jinja Exception: roles must alternate"), "request"),
        (fault(500, "Failed to parse tool call arguments as JSON"), "request"),
        (fault(400, "Unknown parameter: 'rate_limit_tier'."), "request"),
        (fault(400, "Invalid schema for function 'retry_policy'."), "request"),
        (fault(200, code="server_error"), "server"),
        (fault(200, type="invalid_request_error"), "request"),
    ],
)
def test_only_rate_limits_and_server_trouble_are_retried(found, kind):
    assert (found.kind, found.transient) == (kind, kind in ("rate", "server"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'[{"error": {"code": 400, "message": "In an array."}}]', "In an array."),
        (b'{"error": "A string."}', "A string."),
        (b'{"detail": "From FastAPI."}', "From FastAPI."),
        (b'{"error": {"message": "Failed", "metadata": {"raw": "upstream"}}}', "Failed: upstream"),
        (b"<html><h1>Bad\n Gateway</h1></html>", "Bad Gateway"),
        (b'{"error": {"message": "\\ud83d \xff"}}', "\ufffd \ufffd"),
        (b"", "No reason was given."),
        (b"[" * 5000, "[" * 2000),
    ],
    ids=range(8),
)
def test_the_servers_own_words_are_found_in_any_body(body, message):
    assert from_response(400, {}, body, now=0).message == message


@pytest.mark.parametrize(
    ("message", "headers", "seconds"),
    [
        ("", {"retry-after": "2"}, 2),
        ("", {"retry-after": "1.5"}, 1.5),
        ("", {"retry-after-ms": "250", "retry-after": "9"}, 0.25),
        ("", {"retry-after": "Thu, 01 Jan 1970 00:00:07 GMT"}, 7),
        ("", {"retry-after": "soon"}, None),
        ("", {"retry-after": "-1"}, None),
        ("Please try again in 1.2s.", {}, 1.2),
        ("Please try again in 1m30s.", {}, 90),
        ("Try again in 28ms", {}, 0.028),
        ("Please retry after 6 seconds.", {}, 6),
    ],
)
def test_a_wait_is_read_in_every_form(message, headers, seconds):
    assert fault(429, message, headers).delay == seconds


def test_a_bare_rate_limit_backs_off_for_over_a_minute_and_then_gives_up():
    policy = RetryPolicy.of(Provider())
    delays = [policy.delay(fault(429), failures) for failures in range(1, 10)]
    assert delays == [1, 2, 4, 8, 16, 30, 30, 30, None]


def test_jitter_never_shortens_a_wait():
    assert [jittered(4, 0), jittered(4, 1), jittered(400, 1)] == [4, 5, 405]


def test_a_request_above_the_accounts_tokens_a_minute_is_made_smaller_and_not_waited_on():
    said = "Request too large for m on tokens per min (TPM): Limit 30000, Requested 45000."
    found = fault(429, said, code="rate_limit_exceeded")
    assert (found.kind, found.window, found.transient) == ("overflow", 30000, False)
