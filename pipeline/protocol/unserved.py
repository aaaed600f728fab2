"""The methods and fields of Codex's protocol that triode refuses, each with the reason."""

from fnmatch import fnmatchcase
from typing import Any

from triode.pipeline.protocol.base import ProtocolError

# By reason. A name that ends in `*` stands for all that begin like it.
METHODS = {
    "it needs OpenAI's own back end": """
        account/gatewayOAuth/* account/rateLimit* account/securitySetup/read account/usage/read
        account/sendAddCreditsNudgeEmail account/workspaceMessages/read accountSession/*
        feedback/upload plugin/search plugin/share/* plugin/skill/read remoteControl/*
        userVerification/*
    """,
    "a thread's environment is chosen before its first turn": "thread/environment/attach",
    "a spoken conversation is not stored": "thread/realtime/list",
    "the voice is set in config.toml": "account/voiceSettings/*",
    "triode's Windows support has no set-up step": "windowsSandbox/*",
    "clouds are set up with modelProvider/config/write": "account/bedrock/* account/gcp/setup",
    "its reviewer leaves no denial to approve later": """
        thread/approveGuardianDeniedAction thread/guardianReview
    """,
    "its memory is one file of notes for each project, which memory/read names": """
        memory/reset memory/status thread/memory*
    """,
    "it is experimental in Codex": """
        fs/createUniqueDirectory fuzzyFileSearch/* mcpServer/event/* mock/* process/* project/*
        rollout/compress server/diagnostics thread/decrement_elicitation thread/items/read
        thread/increment_elicitation thread/metadata/list thread/prediction/request
        thread/prepareApprovedPlan thread/readState/update thread/sample* thread/search*
        thread/timeline/list turn/settings/update
    """,
}

_OPENING = ("useSearchMcp",)
# Fields that would change what happens. They pass only if they are null, false or empty.
FIELDS = {
    "thread/start": (
        *_OPENING,
        *("projectId", "selectedCapabilityRoots"),
        *("daybreakEnabled", "experimentalRawEvents"),
    ),
    "thread/resume": (*_OPENING, "history", "path"),
    "thread/fork": (*_OPENING, "path", "attachToSource", "experimentalPredictionMode"),
    "thread/list": ("originators",),
    "thread/delete": ("savedSideChatIds",),
    "thread/metadata/update": ("daybreakEnabled", "projectId"),
    "turn/start": ("toolOutput", "cyberAccessProgram"),
    "thread/realtime/start": (
        *("backendReasoningStatus", "clientManagedHandoffs", "delegationAckFiller", "initialItems"),
        *("codexResponseHandoffChannelPrefixes", "codexResponseHandoffMode"),
        *("codexResponseItemPrefix", "codexResponsesAsItems", "flushTranscriptTailOnSessionEnd"),
        *("realtimeStartInstructions", "realtimeEndInstructions"),
    ),
    "externalAgentConfig/detect": ("maxSessions", "maxSessionAgeDays"),
    "environment/add": ("authBearerToken", "skills", "websocketRequestId"),
    "marketplace/add": ("sparsePaths",),
    "plugin/read": ("remoteMarketplaceName",),
    "plugin/install": ("remoteMarketplaceName",),
    "mcpServerStatus/list": ("connectorId", "environmentId"),
    "mcpServer/oauth/login": ("environmentId",),
    "mcpServer/resource/read": ("_meta", "connectorId", "environmentId", "target"),
    "mcpServer/tool/call": ("_meta", "environmentId"),
}


def reason_for(method: str) -> str | None:
    for reason, names in METHODS.items():
        if any(fnmatchcase(method, name) for name in names.split()):
            return reason
    return None


def refusal_of(method: str) -> ProtocolError:
    if reason := reason_for(method):
        return ProtocolError(f"{method[:100]} is not served: {reason}")
    return ProtocolError(f"unknown method {method[:100]}")


def check_fields(method: str, params: Any) -> None:
    given = params if isinstance(params, dict) else {}
    # No environments means no commands, which only a new thread can be given.
    if given.get("environments") == [] and method != "thread/start":
        raise ProtocolError(f"triode does not support empty environments in {method}; leave it out")
    for name in FIELDS.get(method, ()):
        if given.get(name):
            raise ProtocolError(f"triode does not support {name} in {method}; leave it out")
