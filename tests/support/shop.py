"""The images of deploy/examples/shop.yaml, built in the lab, and a client that places orders.

The lab cannot reach Docker Hub. So Debian's PostgreSQL stands in for the image `postgres`, with
the parts of its interface that the example uses.
"""

import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from nodemesh.lab import tools
from nodemesh.lab.containers import image
from nodemesh.lab.containers.engines import REGISTRY
from tests.support import databases
from tests.support.project import DEPLOY, run
from tests.support.waiting import eventually

SOURCE = DEPLOY / "examples/shop"
POSTGRES = f"{REGISTRY}/postgres:15"

_PROGRAMS = ("initdb", "pg_dump", "pg_isready", "pg_restore", "postgres", "psql")
_POSTGRES_DOCKERFILE = f"""
FROM {REGISTRY}/busybox
COPY root /
RUN ["sh", "-ec", "\
    printf 'root:x:0:0::/root:/bin/sh\\\\npostgres:x:999:999::/tmp:/bin/sh\\\\n' > /etc/passwd; \
    printf 'root:x:0:\\\\npostgres:x:999:\\\\n' > /etc/group; \
    mkdir -p /usr/share/zoneinfo /usr/local/bin /var/run/postgresql /var/lib/postgresql/data; \
    ln -s /usr/lib/postgresql/*/bin/* /usr/local/bin; \
    chown 999:999 /var/run/postgresql /var/lib/postgresql/data"]
ENV PGDATA=/var/lib/postgresql/data PATH=/usr/local/bin:/bin
VOLUME /var/lib/postgresql/data
STOPSIGNAL SIGINT
ENTRYPOINT ["sh", "/entrypoint"]
CMD ["postgres"]
"""
# Like the original, it starts as root, takes over its folder, and goes on as its own user.
_ENTRYPOINT = """
set -e
if [ "$(id -u)" = 0 ]; then
    chown -R postgres:postgres "$PGDATA"
    chmod 700 "$PGDATA"
    exec su -p postgres -c 'exec sh /entrypoint "$@"' -- sh "$@"
fi
if [ ! -e "$PGDATA/PG_VERSION" ]; then
    echo "$POSTGRES_PASSWORD" > /tmp/password
    initdb --username="$POSTGRES_USER" --pwfile=/tmp/password --no-locale
    rm /tmp/password
    echo "create database $POSTGRES_USER" | postgres --single postgres
    echo "host all all all scram-sha-256" >> "$PGDATA/pg_hba.conf"
    echo "listen_addresses = '*'" >> "$PGDATA/postgresql.conf"
fi
exec "$@"
"""

_CLIENT = """
import http.client, itertools, time
end = time.time() + 900
for number in itertools.takewhile(lambda _: time.time() < end, itertools.count()):
    time.sleep(0.1)
    connection = http.client.HTTPConnection("127.0.0.1", timeout=30)
    try:
        connection.request("POST", "/", str(number), {"Host": "shop.example.test"})
        print(number, connection.getresponse().status, flush=True)
    except (OSError, http.client.HTTPException) as error:
        print(number, type(error).__name__, flush=True)
"""


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def push_postgres(registry):
    with tempfile.TemporaryDirectory() as context:
        root = Path(context, "root")
        (version,) = databases.FILES.glob("usr/lib/postgresql/*")
        for folder in (version / "lib", databases.FILES / "usr/share/postgresql"):
            without = shutil.ignore_patterns("bitcode", "llvmjit*", "man")
            shutil.copytree(folder, root / folder.relative_to(databases.FILES), ignore=without)
        for program in (version / "bin" / name for name in _PROGRAMS):
            _copy(program, root / program.relative_to(databases.FILES))
            for library in re.findall(r"/\S+", run("ldd", program)):
                _copy(library, root / library.lstrip("/"))
        (root / "entrypoint").write_text(_ENTRYPOINT)
        Path(context, "Dockerfile").write_text(_POSTGRES_DOCKERFILE)
        registry.push(Path(context), POSTGRES)


def push_api(registry, *migrations):
    """Build the example's Dockerfile as shop:1. Each further release adds one of the migrations."""
    image.download(print)
    with tempfile.TemporaryDirectory() as wheels:
        (requirement,) = re.findall(r"\S+==\S+", (SOURCE / "Dockerfile").read_text())
        tools.fetch(
            requirement, [sys.executable, "-m", "pip", "download", "-d", wheels, requirement]
        )
        registry.build(SOURCE, f"{REGISTRY}/shop:1", image.prepare(registry, Path(wheels)))
    registry.upload(f"{REGISTRY}/shop:1")
    for number, migration in enumerate(migrations, 2):
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, f"{number:03}.sql")).write_text(migration)
            dockerfile = f"FROM {REGISTRY}/shop:{number - 1}\nCOPY {file.name} migrations/\n"
            registry.push_dockerfile(dockerfile, f"{REGISTRY}/shop:{number}", [file])


class Customer:
    """Places numbered orders through this host's ingress, for as long as the block lasts."""

    def __init__(self, machine):
        self._machine = machine

    def __enter__(self):
        self._process = self._machine.spawn(sys.executable, "-IS", "-c", _CLIENT)
        return self

    def __exit__(self, *_):
        self._process.stop(signal.SIGTERM)

    def _answers(self):
        return dict(re.findall(r"^(\d+) (\w+)\n", self._process.log.read_text(), re.MULTILINE))

    @property
    def acknowledged(self):
        return {order for order, answer in self._answers().items() if answer == "201"}

    @property
    def failed(self):
        return {order: answer for order, answer in self._answers().items() if answer != "201"}

    def wait_for_more(self):
        enough = len(self.acknowledged) + 10
        eventually(lambda: len(self.acknowledged) >= enough, 90)
