"""Adds the user's credential to a command's downloads from a registry that needs one.

The tool must keep using the registry's real address, or its lock file would name another. So for
these hosts alone the proxy ends TLS itself, with a certificate from an authority that exists only
in this session's memory, and that only its commands trust.
"""

import os
import re
import ssl
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import h11
import trio
from trio.abc import Stream

from triode.pipeline.sandbox.proxy_requests import BadRequest, refusal
from triode.pipeline.sandbox.registries import (
    CERTIFICATE_VARIABLES,
    Registries,
    Registry,
    authorization_for,
)

if TYPE_CHECKING:
    import trustme

_CERTIFICATE = rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----"
_HANDSHAKE_SECONDS = 30


class Mirrors:
    """The relay to one session's registries that have a credential. Making one is slow."""

    def __init__(self, registries: Registries, folder: Path) -> None:
        """Commands can read `folder`."""
        self.registries = registries
        # What makes tools trust the authority.
        self.variables: dict[str, str] = {}
        self.java_options: list[str] = []
        self._certified: dict[str, ssl.SSLContext] = {}
        if any(each.authorization and each.tls for each in registries.all):
            self._write_trust_stores(folder)

    async def relay(
        self, client: Stream, server: Stream, received: bytes, registries: list[Registry]
    ) -> None:
        """Both are connected. `received` is what the client has sent to these `registries`."""
        host = registries[0].host
        if any(registry.tls for registry in registries if registry.authorization):
            if received:  # A credential for HTTPS never travels without it.
                raise BadRequest(400, f"Use https:// for {host}.")
            client = inside = trio.SSLStream(
                client, self._certificate_for(host), server_side=True, https_compatible=True
            )
            checks = self._verifying if host not in self.registries.unverified else _unverifying()
            server = outside = trio.SSLStream(
                server, checks, server_hostname=host, https_compatible=True
            )
            with trio.fail_after(_HANDSHAKE_SECONDS):
                await inside.do_handshake()
                try:
                    await outside.do_handshake()
                except trio.BrokenResourceError as error:
                    await inside.send_all(refusal(502, f"TLS to {host} failed: {error.__cause__}"))
                    return
        near, far = _Peer(client, h11.SERVER), _Peer(server, h11.CLIENT)
        if received:
            near.http.receive_data(received)
        with suppress(trio.BrokenResourceError):
            while await _exchange(near, far, registries):
                near.http.start_next_cycle()
                far.http.start_next_cycle()
            await client.aclose()

    @cached_property
    def _authority(self) -> "trustme.CA":
        import trustme

        return trustme.CA(organization_name="triode", organization_unit_name=os.urandom(8).hex())

    @cached_property
    def _trusted(self) -> list[bytes]:
        """The authorities that the user's tools trust already."""
        import certifi

        system = ssl.get_default_verify_paths().openssl_cafile
        files = [system if os.path.isfile(system) else certifi.where()]
        return list(dict.fromkeys(_certificates_in([*files, *self.registries.certificate_files])))

    @cached_property
    def _verifying(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=b"\n".join(self._trusted).decode())
        return context

    def _certificate_for(self, host: str) -> ssl.SSLContext:
        if host not in self._certified:
            context = self._certified[host] = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._authority.issue_cert(host).configure_cert(context)
        return self._certified[host]

    def _write_trust_stores(self, folder: Path) -> None:
        from cryptography import x509
        from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12

        certificates = [*self._trusted, self._authority.cert_pem.bytes()]
        # Commands that are running go on with the files of an earlier authority.
        bundle = folder / f"certificates-{os.urandom(4).hex()}.pem"
        bundle.write_bytes(b"\n".join(certificates))
        self.variables = dict.fromkeys(CERTIFICATE_VARIABLES, str(bundle))
        with warnings.catch_warnings(action="ignore"):  # Some old roots break today's rules.
            parsed = x509.load_pem_x509_certificates(bundle.read_bytes())
            entries = [pkcs12.PKCS12Certificate(c, b"%d" % n) for n, c in enumerate(parsed)]
        store = bundle.with_suffix(".p12")
        store.write_bytes(pkcs12.serialize_java_truststore(entries, NoEncryption()))
        self.java_options = [f'"-Djavax.net.ssl.trustStore={store}"']


class _Peer:
    """One side of an HTTP connection."""

    def __init__(self, stream: Stream, role: type[h11.CLIENT | h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(role)

    async def receive(self) -> h11.Event:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(bytes(await self.stream.receive_some()))
        assert isinstance(event, h11.Event)
        return event

    async def send(self, event: h11.Event) -> None:
        await self.stream.send_all(self.http.send(event) or b"")

    async def send_body_of(self, other: "_Peer") -> None:
        while isinstance(event := await other.receive(), h11.Data):
            await self.send(event)
        await self.send(h11.EndOfMessage())


async def _exchange(client: _Peer, server: _Peer, registries: list[Registry]) -> bool:
    """Passes on one request and its response. True if another may follow."""
    if not isinstance(request := await _next_request(client, server), h11.Request):
        return False
    if client.http.they_are_waiting_for_100_continue:
        await client.send(h11.InformationalResponse(status_code=100, headers=[]))
    request, authorized = _authorized(request, registries)
    await server.send(request)
    await server.send_body_of(client)
    while isinstance(response := await server.receive(), h11.InformationalResponse):
        pass
    assert isinstance(response, h11.Response)
    # A session's cookie would be a credential too.
    headers = _without(response, *(b"set-cookie", b"authorization") * authorized)
    if response.http_version == b"1.0":  # The client is answered in 1.1, and would send more.
        headers.append((b"Connection", b"close"))
    await client.send(
        h11.Response(status_code=response.status_code, reason=response.reason, headers=headers)
    )
    await client.send_body_of(server)
    return all(
        peer.http.our_state is peer.http.their_state is h11.DONE for peer in (client, server)
    )


async def _next_request(client: _Peer, server: _Peer) -> h11.Event | None:
    """None if the server closes the idle connection, which the client must then see too."""

    async def watch_server() -> None:
        with suppress(trio.BrokenResourceError):
            await server.stream.receive_some()
        idle.cancel_scope.cancel()

    event = None
    async with trio.open_nursery() as idle:
        idle.start_soon(watch_server)
        with suppress(trio.BrokenResourceError):
            event = await client.receive()
        idle.cancel_scope.cancel()
    return event


def _authorized(request: h11.Request, registries: list[Registry]) -> tuple[h11.Request, bool]:
    # The host is ours to name, or a front end that serves several could be sent to another.
    authority = registries[0].authority
    path = request.target.decode("latin-1")
    path = path.removeprefix(f"http://{authority}")  # The form that the user's own proxy takes.
    credential = authorization_for(registries, request.method.decode(), path)
    dropped = [b"host", b"expect", b"upgrade"]
    added = [(b"Host", authority.encode())]
    if credential:
        dropped += b"authorization", b"x-http-method-override", b"x-original-url", b"x-rewrite-url"
        added.append((b"Authorization", credential.encode()))
    headers = added + _without(request, *dropped)
    return h11.Request(method=request.method, target=request.target, headers=headers), bool(
        credential
    )


def _without(message: h11.Request | h11.Response, *names: bytes) -> list[tuple[bytes, bytes]]:
    return [
        (name, value) for name, value in message.headers.raw_items() if name.lower() not in names
    ]


def _certificates_in(files: Iterable[str]) -> Iterator[bytes]:
    for file in filter(os.path.isfile, files):
        with suppress(OSError):
            yield from re.findall(_CERTIFICATE, Path(file).read_bytes())


def _unverifying() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
