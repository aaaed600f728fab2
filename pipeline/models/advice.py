"""Tells the user what a provider said, and what to do about it."""

from triode.pipeline.models.endpoint import Endpoint
from triode.pipeline.sampling import Failed
from triode.pipeline.wire.faults import Fault, Objection

# What the user is told when part of a request is left out. The other objections need no notice,
# since they change nothing that the user asked for.
CONCESSIONS: dict[Objection, str] = {
    "images": "The images so far are left out from here on.",
}


def with_advice(fault: Fault, endpoint: Endpoint, attempts: int) -> Failed:
    status = f" (HTTP {fault.status})" if fault.status else ""
    tries = f", after {attempts} attempts" if fault.transient and attempts > 1 else ""
    said = f"{endpoint.provider.name}{status}{tries}: {fault.message}"
    return Failed(
        fault.kind, f"{said}\n{_advice(fault, endpoint)}".strip(), fault.status, fault.window
    )


def _advice(fault: Fault, endpoint: Endpoint) -> str:
    login = f"`triode login {endpoint.provider_id}`"
    match fault.kind:
        case "auth" if endpoint.key_source:
            return f"Check {endpoint.key_source}, and that it may use this model."
        case "auth":
            return f"No key was sent. Set the provider's env_key, or run {login}."
        case "quota":
            return "Add credit or wait for the quota to renew, then resume the thread."
        case "rate" if fault.delay:
            return f"It asks for a wait of {fault.delay:.0f} s. Resume the thread after that."
        case "rate" | "server":
            return "Resume the thread later, or switch to another model."
        case "connection" if fault.transient:
            return "Check the network and that the server is running, then resume the thread."
        case "request" if fault.status in (404, 405):
            return "Check the model's name (`triode models`), and the base_url and wire_api."
        case "request" if fault.status:
            return "Check the model's name and options. With --trace, triode keeps what it sent."
    return ""
