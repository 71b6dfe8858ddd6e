"""Caddy's JSON for ingress and for the mTLS proxy. Only validated names and numbers go in."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nodemesh.agent.features.certificates import AUTHORITY, CERTIFICATE, KEY, folder_of
from nodemesh.protocol.mesh import DNS_PORT, HTTP_PORT, HTTPS_PORT, Assignment
from nodemesh.protocol.services import (
    INGRESS_CERTIFICATE,
    MTLS_PORT,
    Acme,
    KeyPair,
    Service,
    service_user,
    site_certificate,
)

Json = dict[str, Any]
Services = Mapping[str, Service]

CALLER_HEADER = "X-Nodemesh-Caller"
_RELAYED_HEADER = "X-Nodemesh-Challenge"
_CALLER = "{http.request.tls.client.san.uris.0}"
_SAME_BY_HTTPS = "https://{http.request.host}{http.request.uri}"
_CHALLENGES = "/.well-known/acme-challenge/*"


def _respond(status: int, body: str = "", **more: Any) -> Json:
    return {"handler": "static_response", "status_code": status, "body": body, **more}


def _route(handler: Json, **match: Any) -> Json:
    return {"handle": [handler], "terminal": True, **({"match": [match]} if match else {})}


def _pair(state: Path, name: str, own: KeyPair | None = None) -> Json:
    """The user's own certificate and key, or else those that the cluster issued."""
    folder = folder_of(state, name)
    pair = own or KeyPair((folder / CERTIFICATE).read_text(), (folder / KEY).read_text())
    return {"certificate": pair.certificate, "key": pair.key, "tags": [name]}


def _trust_pool(state: Path, name: str) -> Json:
    pem = (folder_of(state, name) / AUTHORITY).read_text()
    bodies = re.findall(r"-----BEGIN CERTIFICATE-----([^-]*)", pem)
    return {"provider": "inline", "trusted_ca_certs": ["".join(body.split()) for body in bodies]}


def _proxy(wanted: Assignment, name: str, service: Service, *, local: bool) -> Json:
    """Instances are looked up in the node's own DNS, which follows gossip."""
    if not service.http_ports:
        return _respond(503, "no instance\n")
    sources = [
        {
            "source": "a",
            "name": f"{wanted.mesh.names.backends(name, port, local=local)}.",
            "port": str(MTLS_PORT if service.policy and not local else port),
            "refresh": "1s",
            "resolver": {"addresses": [f"udp/{wanted.me.address}:{DNS_PORT}"]},
            "versions": {"ipv4": True, "ipv6": False},
        }
        for port in service.http_ports
    ]
    return {
        "handler": "reverse_proxy",
        "dynamic_upstreams": {"source": "multi", "sources": sources},
        "load_balancing": {"try_duration": "4s", "try_interval": "50ms"},
        "transport": {"protocol": "http", "dial_timeout": "1s"},
        # A reload would otherwise end every WebSocket.
        "stream_close_delay": "24h",
        "headers": {
            "request": {"set": {"Host": ["{http.request.hostport}"]}, "delete": [CALLER_HEADER]}
        },
    }


def _server(listen: str, routes: list[Json], **more: Any) -> Json:
    return {
        "listen": [listen],
        "protocols": ["h1", "h2"],
        "automatic_https": {"disable": True},
        "read_header_timeout": "30s",
        "routes": routes,
        **more,
    }


def mtls(wanted: Assignment, services: Services, state: Path) -> Json:
    if not services:
        return {}
    names, routes = wanted.mesh.names, []
    for name, service in services.items():
        listed = service.policy.callers if service.policy else ()
        callers = [
            *map(names.service_identity, listed),
            *([names.ingress_identity] if service.site else []),
        ]
        proxy = _proxy(wanted, name, service, local=True)
        proxy["headers"] = {"request": {"set": {CALLER_HEADER: [_CALLER]}}}
        if service.http_ports:
            # Caddy takes the keys of one `vars` as alternatives, so each has its own level.
            allowed = {"handler": "subroute", "routes": [_route(proxy, vars={_CALLER: callers})]}
            asked = {"{http.request.tls.server_name}": [names.service(name)]}
            routes.append({"match": [{"vars": asked}], "handle": [allowed]})
    routes.append(_route(_respond(403, "the caller is not listed in the service's policy\n")))
    users = [service_user(name) for name in services]
    clients = {"mode": "require_and_verify", "ca": _trust_pool(state, users[0])}
    server = _server(
        f"{wanted.me.address}:{MTLS_PORT}",
        routes,
        strict_sni_host=False,
        tls_connection_policies=[{"client_authentication": clients}],
    )
    pairs = [_pair(state, user) for user in users]
    return {"http": {"servers": {"mtls": server}}, "tls": {"certificates": {"load_pem": pairs}}}


def _challenge_routes(wanted: Assignment, hosts: list[str]) -> list[Json]:
    """Caddy answers its own challenges first. Any other may belong to another ingress node."""
    others = [peer.address for _, peer in sorted(wanted.peers.items()) if peer.ingress]
    if not (hosts and others):
        return []
    relay = {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": f"{address}:{HTTP_PORT}"} for address in others],
        "load_balancing": {
            "selection_policy": {"policy": "round_robin"},
            "retries": 4 * len(others),
        },
        "transport": {"protocol": "http", "dial_timeout": "1s"},
        "headers": {"request": {"set": {_RELAYED_HEADER: ["relayed"]}}},
    }
    # Hanging up makes the node that relayed it try the next.
    unknown = {"handler": "static_response", "abort": True}
    return [
        _route(unknown, path=[_CHALLENGES], header={_RELAYED_HEADER: ["relayed"]}),
        _route(relay, path=[_CHALLENGES], host=hosts),
    ]


def _automation(acme: Acme, hosts: list[str], authority_file: Path) -> Json:
    issuer = {
        "module": "acme",
        "ca": acme.server,
        "test_ca": acme.server,
        "challenges": {"tls-alpn": {"disabled": True}},
        **({"email": acme.email} if acme.email else {}),
        **({"trusted_roots_pem_files": [str(authority_file)]} if acme.authority else {}),
    }
    return {"policies": [{"subjects": hosts, "issuers": [issuer]}]}


def _site_handler(wanted: Assignment, state: Path, name: str, service: Service) -> Json:
    handler = _proxy(wanted, name, service, local=False)
    if service.policy and service.http_ports:
        folder = folder_of(state, INGRESS_CERTIFICATE)
        # While the mTLS proxy is reconfigured, a connection takes a second. Caddy would not try
        # it again if its own configuration were replaced meanwhile.
        handler["transport"]["dial_timeout"] = "1.5s"
        handler["transport"]["tls"] = {
            "ca": _trust_pool(state, INGRESS_CERTIFICATE),
            "server_name": wanted.mesh.names.service(name),
            "client_certificate_file": str(folder / CERTIFICATE),
            "client_certificate_key_file": str(folder / KEY),
        }
    return handler


def ingress(wanted: Assignment, services: Services, state: Path, authority_file: Path) -> Json:
    mesh, plain, secure, policies, automated = wanted.mesh, [], [], [], []
    # Listed so that its renewal changes the configuration, and Caddy reads its files again.
    protected = any(service.policy for service in services.values())
    pairs = [_pair(state, INGRESS_CERTIFICATE)] if protected else []
    redirect = _respond(308, headers={"Location": [_SAME_BY_HTTPS]})
    for name, service in sorted(services.items()):
        if not (site := service.site):
            continue
        hosts, tag = list(site.hosts), site_certificate(name)
        served = _route(_site_handler(wanted, state, name, service), host=hosts)
        plain.append(served if site.tls == "None" else _route(redirect, host=hosts))
        if site.tls == "ACME":
            automated += hosts
            policies.append({"match": {"sni": hosts}})
        elif site.tls != "None":
            pairs.append(_pair(state, tag, mesh.private.site_keys.get(name)))
            policies.append({"match": {"sni": hosts}, "certificate_selection": {"any_tag": [tag]}})
        secure += [served] if site.tls != "None" else []
    unknown = _route(_respond(404, "no service has this host name\n"))
    servers = {
        "http": _server(f":{HTTP_PORT}", [*_challenge_routes(wanted, automated), *plain, unknown])
    }
    if secure:
        servers["https"] = _server(
            f":{HTTPS_PORT}", [*secure, unknown], tls_connection_policies=policies
        )
    tls: Json = {"certificates": {"load_pem": pairs, "automate": automated}}
    if mesh.acme and automated:
        tls["automation"] = _automation(mesh.acme, automated, authority_file)
    return {"http": {"servers": servers}, "tls": tls}
