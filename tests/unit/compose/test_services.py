"""What each key of a Compose service becomes."""

import base64
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("web", "fields"),
    [
        ("command: a 'b c'", {"command": None, "args": ["a", "b c"]}),
        ("command: []", {"args": []}),
        ("command: a && b", {"args": ["a"]}),
        ("command: a 1 2>&1", {"args": ["a", "1"]}),
        (
            r"""command: 'a\tb "c\nd\." ''e\n'' $$(f g)'""",
            {"args": ["a\tb", "c\nd.", r"e\n", "$(f g)"]},
        ),
        ("entrypoint: a b", {"command": ["a", "b"], "args": None}),
        ("entrypoint: [a], command: [b, 1]", {"command": ["a"], "args": ["b", "1"]}),
        ("entrypoint: '', command: b c", {"command": ["b", "c"], "args": None}),
        (
            "stop_signal: int, stop_grace_period: 1m30s",
            {"stop": {"signal": "SIGINT", "gracePeriod": "90s"}},
        ),
        ("stop_signal: 3", {"stop": {"signal": "SIGQUIT"}}),
        (
            "mem_limit: 512M, cpus: .5, pids_limit: -1",
            {"resources": {"limits": {"memory": "512Mi", "cpu": "500m"}}},
        ),
        (
            "deploy: {resources: {reservations: {memory: 1.5gb, cpus: '2'}}}",
            {"resources": {"requests": {"memory": "1536Mi", "cpu": 2}}},
        ),
        (
            "deploy: {replicas: 3, update_config: {order: stop-first}}",
            {"replicas": 3, "strategy": "Recreate"},
        ),
        ("deploy: {mode: global}", {"everyNode": True}),
        (
            "deploy: {placement: {constraints: [node.labels.disk == ssd]}}",
            {"placement": {"matchLabels": {"disk": "ssd"}}},
        ),
        ("healthcheck: {test: [NONE]}", {"healthCheck": None}),
    ],
)
def test_keys_become_fields(run, web, fields):
    spec = run(web).spec()
    assert {field: spec.get(field) for field in fields} == fields


def test_a_health_check_keeps_dockers_defaults(run):
    found = run("healthcheck: {test: a || b, start_period: 500ms}")
    assert found.says("start_period: unlike in Docker, a start that takes 5m longer")
    assert found.spec()["healthCheck"] == {
        "command": ["/bin/sh", "-c", "a || b"],
        "interval": "30s",
        "timeout": "30s",
        "failureThreshold": 3,
        "startPeriod": "1s",
        "restartAfter": "5m",
    }


@pytest.mark.parametrize(
    "web", ["stop_signal: SIGPWR", "mem_limit: 1k", "working_dir: app", "restart: 'no'"]
)
def test_a_value_that_nodemesh_does_not_take_is_named(run, web):
    found = run(web)
    assert found.says(f"services.web.{web.partition(':')[0]}: left out: ")
    assert found.spec() == run().spec()


def test_an_image_that_is_built_is_never_a_bare_name(run):
    text = "services: {web: {build: {context: app, target: t}}, own: {build: ., image: me/own}}"
    assert run(text=text).spec()["image"] == "registry.invalid/web"
    found = run(text=text, prefix="r.test/shop")
    assert (found.spec()["image"], found.spec("own")["image"]) == ("r.test/shop/web", "me/own")
    assert found.says("docker build --push -t r.test/shop/web --target t app")


def test_passwords_go_to_secrets_or_are_announced(run):
    variables = "[DB_PASSWORD=hunter22, URL=pg://u:swordfish@db, X=$API_KEY, TZ=$ZONE, KEY_FILE=/k]"
    web = f"environment: {variables}, command: run -P hunter22"
    found = run(web, files={".env": "API_KEY=abcdef\nZONE=UTC"})
    assert [entry["name"] for entry in found.spec()["env"]] == ["TZ", "KEY_FILE"]
    assert found.env()["X"] == "abcdef"
    assert found.says("services.web.command: seems to hold a password")
    assert found.says("the values of ZONE stand in the manifests")
    assert not any(map(found.says, ("hunter22", "swordfish", "abcdef")))


@pytest.mark.parametrize(
    ("entry", "listed"),
    [
        ("'8080:80'", [(80, 8080)]),
        ("'0.0.0.0:53:53/udp', '53:53'", [(53, 53), (53, 53)]),
        ("'9090-9091:80-81'", [(80, 9090), (81, 9091)]),
        ("'8000-9000:80'", [(80, 8000)]),
        ("{target: 80, published: '81'}", [(80, 81)]),
        ("80", [(80, None)]),
        ("'127.0.0.1:80:80'", [(80, None)]),
        ("'127.0.0.1::80'", [(80, None)]),
        ("'[::1]:80:80', '::1:81:81'", [(80, None), (81, None)]),
        ("'10.0.0.5:80:80'", [(80, None)]),
        ("{target: 80, published: 80, host_ip: 127.0.0.1}", [(80, None)]),
        ("'51820:1/udp'", [(1, None)]),
        ("'1-60000:1-60000', '1:1/sctp'", []),
    ],
)
def test_only_a_port_on_every_address_is_published(run, entry, listed):
    found = run(f"ports: [{entry}]")
    assert [(port["port"], port.get("publish")) for port in found.spec().get("ports", ())] == listed
    assert found.says("services.web.ports")


def test_networks_become_rules_and_every_name_an_alias(run):
    found = run(
        text="""
        services:
          My_DB: {image: a, container_name: pg, networks: {back: {aliases: [db.test, web]}}}
          my-db: {image: a, network_mode: none}
          web:
            image: a
            networks: [back, front]
            links: ["My_DB:store"]
            depends_on: {migrate: {condition: service_completed_successfully}}
          edge: {image: a, networks: [front]}
          migrate: {image: a, networks: [back], depends_on: [My_DB], ports: [80]}
        networks: {back: {internal: true}, front: }
        """
    )
    back, front = {"services": ["my-db-2", "web"]}, {"services": ["web", "edge"]}
    assert found.rules == [
        {"name": "shop-back", "from": back | {"jobs": ["migrate"]}, "to": back},
        {"name": "shop-front", "from": front, "to": front},
    ]
    assert found.spec("my-db-2")["aliases"] == ["my_db", "pg", "db.test", "store"]
    assert found.says("aliases[0]: hides the public name db.test")
    assert found.says("aliases[1]: web leads to web")
    assert found.says("networks.back.internal: left out")
    assert (found.named("migrate")["kind"], found.spec("migrate")["retries"]) == ("NodeJob", 10)
    assert found.says("services.migrate.ports: left out: a NodeJob")
    assert found.says("does not wait for the NodeJob migrate")


def test_volumes_are_kept_and_a_shared_one_is_named(run):
    found = run(
        "volumes: ['my_data:/a', /b, '/srv/c:/c:ro', '/var/run/docker.sock:/d', 'C:\\x:/e',"
        " {type: tmpfs, target: /f}]",
        "  other: {image: a, volumes: ['my_data:/a']}\nvolumes: {my_data: , unused: }",
    )
    assert found.mounts() == {
        "/a": {"name": "my-data", "mountPath": "/a"},
        "/b": {"name": "b", "mountPath": "/b"},
        "/c": {"name": "c", "mountPath": "/c", "hostPath": "/srv/c", "readOnly": True},
    }
    assert all(found.says(f"web.volumes[{n}]: left out") for n in (3, 4, 5))
    assert found.says("other.volumes[0]: cannot be shared with web")
    assert found.says("volumes.unused: left out")


def test_files_of_the_project_become_config_maps_and_keys_secrets(run):
    key = "-----BEGIN PRIVATE KEY-----\nabc\n"
    files = {
        "conf/a.conf": "a\r\n",
        "conf/logo.png": b"\x89\xff",
        "tls.pem": key,
        "tree/top file": "t",
        "tree/sub/b": "b",
        "pw.txt": "sesame",
    }
    found = run(
        "volumes: ['./conf:/conf', '$PWD/tree:/tree:ro', './tls.pem:/tls.pem:ro'],"
        " secrets: [pw, {source: outer, target: o}], configs: [{source: c, target: /etc/c}]",
        "secrets: {pw: {file: pw.txt}, outer: {external: true}}\nconfigs: {c: {content: hi}}",
        files=files,
    )
    assert set(found.mounts()) == {
        *("/conf", "/tree/top file", "/tree/sub", "/tls.pem"),
        *("/run/secrets/pw", "/run/secrets/o", "/etc/c"),
    }
    conf = found.named("shop-conf")
    assert conf["data"] == {"a.conf": "a\r\n"}
    assert base64.b64decode(conf["binaryData"]["logo.png"]) == b"\x89\xff"
    assert found.named("shop-tls-pem")["stringData"] == {"tls.pem": key}
    assert not any(text in found.public for text in ("sesame", "PRIVATE"))
    assert found.says("kubectl create secret generic shop-outer --from-file=outer=FILE")
    assert found.says("volumes[0]: is copied into the manifests, and mounted read-only")


@pytest.mark.parametrize(
    ("source", "kept", "why"),
    [
        ("./src:/m", False, "source code"),
        (".:/m", False, "source code"),
        ("../private.txt:/m", False, "outside the project"),
        ("./link:/m", False, "outside the project"),
        ("~/.ssh:/m", False, "outside the project"),
        ("../pgdata:/m", True, "outside the project"),
        ("~/vault:/m", True, "outside the project"),
        ("./acme.json:/m", False, "the program writes to it"),
        ("./settings:/config", True, "the program's own data"),
        ("./site.example:/var/lib/site", True, "there is no ./site.example"),
        ("./gone.conf:/m.conf", False, "there is no ./gone.conf"),
        ("./large/file:/m", False, "limit of 1 MB"),
        ("./large:/m:ro", False, "limit of 1 MB"),
        ("./state:/m", True, "the program's own data"),
        ("./pgdata:/m", True, "there is no ./pgdata"),
    ],
)
def test_what_is_no_setting_is_not_copied(run, source, kept, why):
    Path("../private.txt").write_text("hidden")
    Path("link").symlink_to("../private.txt")
    files = {"src/a.py": "hidden", "state/a.db": "hidden", "large/file": "hidden" * 200_000}
    files |= {"acme.json": "hidden", "settings/app.xml": "hidden"}
    found = run(f"build: ., volumes: ['{source}']", files=files)
    assert "hidden" not in str(found.objects)
    assert [set(volume) for volume in found.mounts().values()] == [{"name", "mountPath"}] * kept
    assert found.says("volumes[0]", why)


def test_a_link_out_of_a_mounted_folder_is_not_followed(run):
    Path("../private.txt").write_text("hidden")
    Path("conf").mkdir()
    Path("conf/link").symlink_to("../../private.txt")
    found = run("volumes: ['./conf:/conf:ro']", files={"conf/a": "a" * 300_000})
    assert list(found.named("shop-conf")["data"]) == ["a"]
    assert found.says("is mounted without link")
    assert found.says("kubectl apply --server-side")


@pytest.mark.parametrize(
    ("db", "paths"),
    [
        ("image: 'postgres:17'", ["/var/lib/postgresql"]),
        ("image: postgres, volumes: [/var/lib/postgresql/data]", ["/var/lib/postgresql/data"]),
        ("image: 'r.test/mysql:8', volumes: [/backups]", ["/backups", "/var/lib/mysql"]),
        ("image: mongo, volumes: [/data]", ["/data"]),
        ("image: bitnami/redis, volumes: [/bitnami]", ["/bitnami"]),
    ],
)
def test_a_database_keeps_its_data_and_a_service_with_no_volume_is_named(run, db, paths):
    found = run(top=f"  db: {{{db}}}")
    assert list(found.mounts("db")) == paths
    assert found.spec("db")["strategy"] == "Recreate"
    assert found.says("the files that web may write are gone at each restart")


def test_a_service_gets_the_image_that_another_builds(run):
    text = "services: {web: {image: app}, api: {build: ., image: 'app:latest'}, db: {image: pg}}"
    found = run(text=text, prefix="r.test")
    assert (found.spec()["image"], found.spec("db")["image"]) == ("r.test/app", "pg")


def test_common_boilerplate_needs_no_permission_of_the_host(run):
    found = run("cap_add: [CHOWN, cap_setuid], volumes: ['/etc/localtime:/etc/localtime:ro']")
    assert found.spec() == run().spec()
    assert found.says("volumes[0]: left out", "TZ")


@pytest.mark.parametrize(
    ("rest", "top", "kind"),
    [
        ("command: seed", "", "NodeJob"),
        ("command: serve, ports: [80]", "", "NodeService"),
        ("command: serve", "  api: {image: a, depends_on: [web]}", "NodeService"),
    ],
)
def test_a_command_that_compose_would_not_restart_is_not_run_over_and_over(run, rest, top, kind):
    found = run(f"restart: 'no', {rest}", top)
    assert found.named("web")["kind"] == kind
    assert found.says("NodeJob")


def test_a_password_that_a_shell_reads_raises_no_alarm_and_one_in_xml_does(run):
    web = "image: postgres, environment: [PASSWORD=postgres], volumes: ['./a.xml:/a.xml:ro']"
    text = f"services: {{web: {{{web}, command: sh -c 'postgres -a $$PASSWORD ping'}}}}"
    found = run(text=text, files={"a.xml": "<ApiKey>0123</ApiKey>"})
    assert not found.says("services.web.command")
    assert found.says("a.xml may hold a password")
