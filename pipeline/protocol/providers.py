"""The messages that list model providers, and change them in the user's config.toml."""

from typing import Literal

from msgspec import UNSET, UnsetType

from triode.pipeline.protocol.base import Request, WireStruct
from triode.pipeline.protocol.settings import Saved

Change = str | UnsetType | None  # None removes the key.


class GatewayAuth(WireStruct):
    mode: Literal["none", "environmentVariable", "externallyConfigured"]
    env_key: str | None


class ProviderSettings(WireStruct, omit_defaults=True):
    type: Literal["openai", "customGateway", "bedrock", "gcp"]
    auth: GatewayAuth | None = None
    profile: str | None = None
    region: str | None = None
    project_id: str | None = None
    location: str | None = None


class ProviderSummary(WireStruct):
    id: str
    name: str
    base_url: str | None  # None if it could hold a secret.
    can_edit: bool
    settings: ProviderSettings


class ProviderListing(WireStruct):
    data: tuple[ProviderSummary, ...]
    default_provider_id: str
    can_change_default: bool


class ProviderList(Request[ProviderListing]):
    """Those that are set up, and the default one."""

    method = "modelProvider/list"


class GatewayChange(WireStruct, tag="customGateway"):
    provider_id: str | None = None  # None makes a new one.
    name: Change = UNSET
    base_url: Change = UNSET
    env_key: Change = UNSET


class BedrockChange(WireStruct, tag="bedrock"):
    provider_id: Literal["amazon-bedrock"]
    profile: Change = UNSET
    region: Change = UNSET


class GoogleChange(WireStruct, tag="gcp"):
    project_id: Change = UNSET
    location: Change = UNSET
    credential_file: None = None  # Google's default credentials are the only ones that are read.


class ProviderWritten(WireStruct):
    provider: ProviderSummary


class ProviderWrite(Request[ProviderWritten]):
    method = "modelProvider/config/write"
    settings: GatewayChange | BedrockChange | GoogleChange


class DefaultProviderSet(Request[Saved]):
    method = "modelProvider/default/set"
    provider_id: str


class ProviderCapabilities(WireStruct):
    image_generation: bool
    web_search: bool


class CapabilitiesRead(Request[ProviderCapabilities]):
    """What the default provider could do on its own side, if the settings asked for it."""

    method = "modelProvider/capabilities/read"
