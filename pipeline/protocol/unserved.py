"""The methods and fields of Codex's protocol that triode refuses, each with the reason."""

from typing import Any

from triode.pipeline.protocol.base import ProtocolError

_BACK_END = "it needs OpenAI's own back end"
# A name that ends in a slash stands for all that begin with it.
METHODS = {
    "account/gatewayOAuth/": _BACK_END,
    "account/rateLimitResetCredit/consume": _BACK_END,
    "account/rateLimits/read": _BACK_END,
    "account/securitySetup/read": _BACK_END,
    "account/sendAddCreditsNudgeEmail": _BACK_END,
    "account/usage/read": _BACK_END,
    "account/workspaceMessages/read": _BACK_END,
    "feedback/upload": _BACK_END,
    "plugin/share/": _BACK_END,
    "plugin/skill/read": _BACK_END,
    "remoteControl/": _BACK_END,
    "app/": "it has no apps",
    "environment/": "it runs commands only on the server's machine",
    "thread/realtime/": "it has no voice",
    "thread/approveGuardianDeniedAction": "its reviewer leaves no denial to approve later",
    "windowsSandbox/": "it does not run on Windows",
}

_OPENING = ("useSearchMcp",)
# Fields that would change what happens. They pass only if they are null, false or empty.
FIELDS = {
    "thread/start": (
        *_OPENING,
        *("environments", "projectId", "selectedCapabilityRoots"),
        *("daybreakEnabled", "experimentalRawEvents"),
    ),
    "thread/resume": (*_OPENING, "history", "path"),
    "thread/fork": (*_OPENING, "path", "attachToSource", "experimentalPredictionMode"),
    "thread/list": ("originators", "currentAccountOnly"),
    "thread/delete": ("savedSideChatIds",),
    "thread/metadata/update": ("daybreakEnabled", "projectId"),
    "thread/settings/update": ("environments",),
    "turn/start": ("environments", "toolOutput", "cyberAccessProgram"),
    "marketplace/add": ("sparsePaths",),
    "plugin/read": ("remoteMarketplaceName",),
    "plugin/install": ("remoteMarketplaceName",),
    "mcpServerStatus/list": ("connectorId", "environmentId"),
    "mcpServer/oauth/login": ("environmentId",),
    "mcpServer/resource/read": ("_meta", "connectorId", "environmentId", "target"),
    "mcpServer/tool/call": ("_meta", "environmentId"),
}


def reason_for(method: str) -> str | None:
    families = (name for name in METHODS if name.endswith("/") and method.startswith(name))
    return METHODS.get(next(families, method))


def refusal_of(method: str) -> ProtocolError:
    if reason := reason_for(method):
        return ProtocolError(f"triode does not serve {method[:100]}: {reason}")
    return ProtocolError(f"unknown method {method[:100]}")


def check_fields(method: str, params: Any) -> None:
    given = params if isinstance(params, dict) else {}
    for name in FIELDS.get(method, ()):
        # An empty list of environments asks for a thread that can run nothing.
        if given.get(name) or (name, given.get(name)) == ("environments", []):
            raise ProtocolError(f"triode does not support {name} in {method}; leave it out")
