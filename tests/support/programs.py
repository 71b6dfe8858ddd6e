"""Programs that tests run as services, and a client that loads them."""

import json
import signal
import sys

from tests.support.waiting import eventually

# Answers with its node and GREETING. `/run?CODE` evaluates Python inside the instance.
SERVER = """
import http.server, os, socket, ssl, sys, urllib.parse, urllib.request
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        path, _, code = self.path.partition("?")
        text = os.environ.get("NODEMESH_NODE", "") + " " + os.environ.get("GREETING", "")
        if path == "/run":
            try: text = str(eval(urllib.parse.unquote_plus(code)))
            except Exception as error: text = f"{type(error).__name__}: {error}"
        self.send_response(500 if os.path.exists("/tmp/sick") and path == "/health" else 200)
        self.send_header("Content-Length", len(text.encode())); self.end_headers()
        self.wfile.write(text.encode())
    do_POST = do_GET
    def log_message(self, *_): pass
def call(url, timeout=2):
    folder = os.environ["NODEMESH_IDENTITY"]
    tls = ssl.create_default_context(cafile=f"{folder}/ca.crt")
    tls.load_cert_chain(f"{folder}/tls.crt", f"{folder}/tls.key")
    return urllib.request.urlopen(url, timeout=timeout, context=tls).read().decode()
print("listening", flush=True)
http.server.ThreadingHTTPServer(("", int(sys.argv[1])), Handler).serve_forever()
"""

# Calls `attempt` until it is interrupted, and then prints how often each result came.
_REPEAT = """
import collections, json, signal, time
seen, end = collections.Counter(), time.time() + 600
def stop(*_):
    global end; end = 0
signal.signal(signal.SIGINT, stop); print("started", flush=True)
while time.time() < end:
    try: seen[attempt()] += 1
    except Exception as error: seen[repr(error)] += 1
    time.sleep(0.02)
print(json.dumps(seen))
"""

_REQUEST = """
import http.client, sys
def attempt():
    client = http.client.HTTPConnection(sys.argv[1], timeout=10)
    client.request("POST", "/", headers={"Host": sys.argv[2]}); reply = client.getresponse()
    result = f"{reply.status} {reply.read().decode().partition(' ')[2]}"; client.close()
    return result
"""

_LOOKUP = """
import sys, dns.message, dns.query
def attempt():
    reply = dns.query.udp(dns.message.make_query(sys.argv[2], "A"), sys.argv[1], timeout=10)
    return f"{sum(map(len, reply.answer))} addresses"
"""

_CALL = """
import sys, urllib.parse, urllib.request
def attempt():
    url = "http://127.0.0.1:8080/run?" + urllib.parse.quote_plus(f"call({sys.argv[1]!r}, 10)")
    return urllib.request.urlopen(url, timeout=15).read().decode().partition(" ")[2]
"""

EVERYONE = {"all": True}


def web(port=8080, greeting="hello", **more):
    return {
        "command": ["/usr/bin/python3", "-c", SERVER, str(port)],
        "env": [{"name": "GREETING", "value": greeting}],
        "ports": [{"name": "http", "port": port}],
        "healthCheck": {"httpPath": "/health", "interval": "1s"},
        "drainTime": "3s",
        **more,
    }


def large_environment(size, letter="x"):
    return [{"name": f"V{n}", "value": letter * 30_000} for n in range(size // 30_000)]


def on(*nodes):
    return {"placement": {"nodes": list(nodes)}, "replicas": len(nodes)}


def open_to_nodes(*services):
    return {"rules": [{"name": "nodes", "from": EVERYONE, "to": {"services": list(services)}}]}


def evaluate(machine, instance, code, port=8080):
    """Evaluate a Python expression in an instance's own process."""
    view = machine.inside(instance)
    return view.fetch(f"http://127.0.0.1:{port}/run", "-G", "--data-urlencode", f"={code}")


class Load:
    """Requests through ingress for as long as the block lasts. Then `seen` counts the answers."""

    def __init__(self, client, address, host):
        script = _REQUEST + _REPEAT
        self._start = lambda: client.spawn(sys.executable, "-IS", "-c", script, address, host)

    def __enter__(self):
        self._process = self._start()
        eventually(self._process.log.read_text)
        return self

    def __exit__(self, *_):
        self._process.stop(signal.SIGINT, grace=15)
        self.seen = json.loads(self._process.log.read_text().splitlines()[-1])


class Calls(Load):
    """Requests by mutual TLS, which an instance of `web()` makes with its own identity."""

    def __init__(self, machine, instance, url):
        command = (sys.executable, "-IS", "-c", _CALL + _REPEAT, url)
        self._start = lambda: machine.inside(instance).spawn(*command)


class Lookups(Load):
    """Questions to a host's own name server, each sent only once."""

    def __init__(self, client, name):
        script = _LOOKUP + _REPEAT
        self._start = lambda: client.spawn(sys.executable, "-c", script, client.mesh_address, name)
