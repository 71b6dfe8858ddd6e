"""The proxy variables, as people write them."""

import base64
import os
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from yarl import URL

from nodemesh.agent.connection import proxy
from nodemesh.agent.connection.proxy import UnusableProxyError

GATEWAY = "https://gateway.example.com:8443"


@pytest.fixture(scope="module")
def chosen(tmp_path_factory):
    nothing_kept = tmp_path_factory.mktemp("etc") / "proxy.json"

    def choose(gateway=GATEWAY, **variables):
        return proxy.settings(variables, nothing_kept).proxy_for(URL(gateway))

    return choose


def credentials(found):
    return base64.b64decode(found.headers["Proxy-Authorization"].removeprefix("Basic "))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("http://proxy.corp:3128", "proxy.corp:3128"),
        ("HTTP://Proxy.Corp:3128/", "proxy.corp:3128"),
        ("proxy.corp:3128", "proxy.corp:3128"),
        (' "http://proxy.corp:3128"\r', "proxy.corp:3128"),
        ("10.0.0.1:80", "10.0.0.1:80"),
        ("[fd00::1]:3128", "[fd00::1]:3128"),
        ("http://proxy", "proxy:1080"),
        ("ann:secret@proxy:8080", "proxy:8080"),
    ],
)
def test_an_address_is_read_as_curl_reads_it(chosen, written, meant):
    assert str(chosen(HTTPS_PROXY=written)) == f"the proxy {meant}"


def test_the_variables_have_the_precedence_that_curl_gives_them(chosen):
    names = ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]
    variables = {name: f"proxy:{port}" for port, name in enumerate(names, 1)}
    for port, name in enumerate(names, 1):
        assert chosen(**variables).url.port == port
        variables[name] = ""
    assert chosen(**variables, http_proxy="proxy:5") is None


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("ann:p%40ss", b"ann:p@ss"),
        ("ann@corp.example:p@s/s#w?o:r d", b"ann@corp.example:p@s/s#w?o:r d"),
        ("CORP\\ann:100%", b"CORP\\ann:100%"),
        ("token", b"token:"),
        ("ann:grüß", "ann:grüß".encode()),
        (os.fsdecode(b"ann:gr\xfc\xdf"), b"ann:gr\xfc\xdf"),
    ],
)
def test_credentials_arrive_whether_or_not_they_were_escaped(chosen, written, sent):
    assert credentials(chosen(https_proxy=f"http://{written}@proxy:3128")) == sent


@given(st.binary(max_size=30))
def test_any_password_arrives_and_is_never_shown(chosen, password):
    found = chosen(https_proxy=f"ann:{quote(password)}@proxy:3128")
    assert credentials(found) == b"ann:" + password
    assert repr(found) == "Proxy(url=URL('http://proxy:3128'))"


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("socks5h://ann:secret@proxy:1080", "by socks5h://"),
        ("https://ann:secret@proxy:3128", "by https://"),
        ("proxy:3128:ann:secret", "malformed"),
        ("http://ann:secret", "malformed"),
        ("http://ann:secret@proxy:99999", "malformed"),
        ("http://ann:secret@proxy..corp:3128", "malformed"),
        ("http://wpad/proxy.pac", "malformed"),
    ],
)
def test_an_unusable_address_is_explained_and_not_repeated(chosen, written, cause):
    with pytest.raises(UnusableProxyError, match=cause) as raised:
        chosen(HTTPS_PROXY=written)
    assert "secret" not in str(raised.value)


@given(*[st.text("ab1:/@[].%*, \n-ü", max_size=20)] * 2)
def test_no_text_raises_another_error(chosen, address, exceptions):
    try:
        found = chosen(HTTPS_PROXY=address, NO_PROXY=exceptions)
    except UnusableProxyError:
        return
    assert found is None or (found.url.host and found.url.user is None)


@pytest.mark.parametrize(
    ("host", "covering", "others"),
    [
        (
            "gateway.example.com",
            "* example.com .example.com *.example.com Gateway.Example.COM. example.com:8443",
            "ample.com gateway example.com:443 10.0.0.0/8 . <local>",
        ),
        (
            "10.1.2.3",
            "* 10.1.2.3 10.0.0.0/8 10.1.2.9/24 10.* 10.1.2.3:8443 https://10.1.2.3:8443/",
            "10.1.2.30 2.3 10.2.0.0/16 10.0.0.0/33 ::/0",
        ),
        ("[fd00::1]", "fd00:0::1 [fd00::1] [fd00::1]:8443 fd00::/8", "fd00::2 0.0.0.0/0"),
    ],
)
def test_no_proxy_takes_names_addresses_and_ranges(chosen, host, covering, others):
    def bypassed(exceptions):
        return chosen(f"https://{host}:8443", HTTPS_PROXY="proxy:1", NO_PROXY=exceptions) is None

    for entry in covering.split():
        assert all(bypassed(f"other{gap}{entry},") for gap in (",", ", ", " ", ";")), entry
    assert [entry for entry in others.split() if bypassed(entry)] == []


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "[::1]"])
def test_a_gateway_on_loopback_is_never_asked_of_a_proxy(chosen, host):
    assert chosen(f"https://{host}:8443", HTTPS_PROXY="proxy:3128") is None


def test_what_was_kept_holds_until_a_variable_replaces_it(tmp_path):
    file = tmp_path / "etc/proxy.json"

    def install(**variables):
        proxy.keep(proxy.settings(variables, file), file)
        kept = proxy.settings({}, file)
        return kept.address, kept.exceptions

    assert install(HTTPS_PROXY="one:1", no_proxy=".corp") == ("one:1", ".corp")
    assert file.read_text() == '{"version":1,"address":"one:1","exceptions":".corp"}'
    assert install() == ("one:1", ".corp")
    assert install(https_proxy="two:2") == ("two:2", ".corp")
    assert install(NO_PROXY="") == ("two:2", "")
    assert install(HTTPS_PROXY="") == ("", "")
    assert not file.exists()
