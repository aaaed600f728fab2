"""The messages about the user's account at OpenAI: a ChatGPT sign-in, or an API key."""

from typing import Literal

from triode.pipeline.protocol.base import Empty, Notification, Request, WireStruct

AuthMode = Literal["chatgpt", "apikey"] | None


class ChatGptAccount(WireStruct, tag="chatgpt"):
    email: str | None
    plan_type: Literal["unknown"] = "unknown"  # The sign-in does not tell it.


class ApiKeyAccount(WireStruct, tag="apiKey"):
    pass


class AccountResult(WireStruct):
    account: ChatGptAccount | ApiKeyAccount | None
    requires_openai_auth: bool  # No provider at all is set up.


class AccountRead(Request[AccountResult]):
    method = "account/read"


class LoginStarted(WireStruct, omit_defaults=True):
    """A key needs no browser, and so has only the type."""

    type: Literal["chatgpt", "apiKey"]
    login_id: str = ""
    auth_url: str = ""


class LoginStart(Request[LoginStarted]):
    """It cancels the client's earlier sign-in, if that is still waiting."""

    method = "account/login/start"
    type: Literal["chatgpt", "apiKey"]
    api_key: str = ""
    new_account: bool = False  # Ours: not the account that signed in before.


class LoginFinish(Request[ChatGptAccount]):
    """Ours: waits for the sign-in's result. A browser on another machine needs `address`."""

    method = "account/login/finish"
    login_id: str
    address: str | None = None  # Where the browser ended.


class LoginCancelled(WireStruct):
    status: Literal["canceled", "notFound"]


class LoginCancel(Request[LoginCancelled]):
    method = "account/login/cancel"
    login_id: str


class Logout(Request[Empty]):
    method = "account/logout"


class LoginCompleted(Notification):
    method = "account/login/completed"
    login_id: str | None
    success: bool
    error: str | None = None


class AccountUpdated(Notification):
    method = "account/updated"
    auth_mode: AuthMode
