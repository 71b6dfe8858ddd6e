"""Programs that keep data in their host's files never run twice on it."""

import itertools
import signal

from nodemesh.protocol.services import service_user, user_id
from tests.support import databases
from tests.support.programs import Load, evaluate, on, open_to_nodes, web
from tests.support.waiting import eventually, throughout

QUICK = {"drainTime": "1s", "healthCheck": {"interval": "1s"}}
DATA = "/var/lib/data"


def restart(team, name, stamp="now"):
    annotations = {"nodemesh.io/restart-requested-at": stamp}
    team.patch("nodeservices", name, {"metadata": {"annotations": annotations}})


def instance_ids(team, name):
    return {instance["id"] for instance in team.get("nodeservices", name)["status"]["instances"]}


def wait_replaced(team, name, earlier):
    eventually(lambda: not instance_ids(team, name) & earlier, 60)
    return team.wait_service(name)


def wait_strategy(team, name, reason):
    def check():
        strategy = team.get("nodeservices", name)["status"]["strategy"]
        return strategy["reason"] == reason and strategy

    return eventually(check)


def test_postgresql_keeps_every_acknowledged_row_however_it_is_replaced(team, rack):
    (a,) = rack.mesh("a", firewall=open_to_nodes("db"), retry={"initial": "1s"})
    databases.install(a)
    databases.create_postgres_folder(a, DATA, user_id(service_user("db")))
    command = [databases.postgres_program("postgres"), "-D", DATA, "-h", "*", "-k", "/tmp"]
    team.add_service("db", command=command, ports=[{"name": "sql", "port": 5432}], **QUICK)
    strategy = wait_strategy(team, "db", "HoldsData")
    assert strategy["type"] == "Recreate"
    assert f"it writes to {DATA}" in strategy["message"]

    psql = (databases.postgres_program("psql"), "-At", "-U", "postgres")

    def edit_a_flag():
        team.edit_service("db", command=[*command, "-c", "work_mem=8MB"])

    def kill_the_agent_meanwhile():
        # PostgreSQL does not stop while a session is open.
        (old,) = team.wait_service("db")["instances"]
        session = a.spawn(*psql, "-h", old["address"], "-c", "select 1", "-c", r"\! sleep 100")
        eventually(lambda: "1" in session.log.read_text())
        restart(team, "db")
        eventually(lambda: "it is stopping" in team.wait_service("db", "RollingOut")["message"])
        a.agent.stop(signal.SIGKILL)
        a.start_agent()

    def ask_for_recreate():
        team.edit_service("db", command=command, strategy="Recreate")

    with databases.Writer(a, "db.svc.mesh.internal") as writer:
        for replace in (edit_a_flag, kill_the_agent_meanwhile, ask_for_recreate):
            writer.wait_for_more()
            earlier = instance_ids(team, "db")
            replace()
            (instance,) = wait_replaced(team, "db", earlier)["instances"]
        writer.wait_for_more()
    rows = a.run(*psql, "-h", instance["address"], "-c", "select n from rows").stdout.split()
    assert writer.acknowledged - set(rows) == set()


def journal(name, first="", **more):
    """Holds a file open, as a database does, and keeps writing its instance's ID there."""
    loop = "while :; do echo $NODEMESH_INSTANCE >&3; sleep 0.05; done"
    script = f"umask 0; {first}\nexec 3>>{DATA}/{name}; {loop}"
    return {"command": ["/bin/sh", "-c", script], **QUICK, **on("a"), **more}


def writers(machine, name):
    """The instances that wrote a journal, in order. Two that overlapped are listed many times."""
    lines = machine.run("cat", f"{DATA}/{name}", check=False).stdout.split()
    return [key for key, _ in itertools.groupby(lines)]


def assert_written_in_turn(team, machine, name, service=None):
    def taken_over():
        (instance,) = team.wait_service(service or name)["instances"]
        seen = writers(machine, name)
        return len(seen) > 1 and seen[-1] == instance["id"] and seen

    seen = eventually(taken_over, 60)
    assert len(seen) == len(set(seen)), name


def test_a_journal_has_one_writer_whatever_replaces_its_instance(team, rack):
    a, b = rack.mesh("ab")
    for machine in (a, b):
        machine.sh(f"install -d -m 777 {DATA}")
    team.add_service("stubborn", **journal("stubborn", "trap '' TERM"))
    for name in ("moved", "renamed", "recreated"):
        team.add_service(name, **journal(name))
    # This one holds its file open only for the moment of each write.
    brief = f"while :; do echo $NODEMESH_INSTANCE >>{DATA}/brief; sleep 0.05; done"
    team.add_service("brief", **journal("brief", command=["/bin/sh", "-c", brief]))
    for name in ("stubborn", "moved", "renamed", "recreated", "brief"):
        wait_strategy(team, name, "HoldsData")

    team.add_service("late", **journal("late", f"until [ -e {DATA}/go ]; do sleep 0.1; done"))
    team.wait_service("late")
    team.edit_service("late", **journal("late"))
    waits = "which may not have opened its files yet"
    eventually(lambda: waits in team.wait_service("late", "RolloutWaiting")["message"])
    a.sh(f"touch {DATA}/go")

    team.add_service("new-name", **journal("renamed"))
    waits = f"it waits for the service renamed to stop, which writes to {DATA}/renamed"
    eventually(lambda: waits in team.wait_service("new-name", "InstancesNotReady")["message"])
    team.delete("nodeservices", "renamed")

    team.delete("nodeservices", "recreated")
    team.add_service("recreated", **journal("recreated", "true"))

    team.edit_service("moved", **on("b"))
    eventually(lambda: writers(b, "moved"))
    # With the same command and address, it would come back under its old ID.
    team.edit_service("moved", **journal("moved", "true"))

    # These come last, since the agent takes no other order while it waits for an instance to end.
    restart(team, "brief")
    restart(team, "stubborn")

    for name in ("late", "moved", "recreated", "stubborn", "brief"):
        assert_written_in_turn(team, a, name)
    assert_written_in_turn(team, a, "renamed", service="new-name")


def test_redis_keeps_what_it_saves_only_as_it_stops_and_a_log_holds_no_rollout_up(team, rack):
    (a,) = rack.mesh("a", nodes={"a": {"ingress": True}}, firewall=open_to_nodes("cache"))
    databases.install(a)
    a.sh(f"install -d -o {user_id(service_user('cache'))} {DATA}; install -d -m 777 /var/lib/web")
    redis = [databases.REDIS_SERVER, "--dir", DATA, "--protected-mode", "no"]
    team.add_service("cache", command=redis, ports=[{"name": "redis", "port": 6379}], **QUICK)
    site = web(ingress={"hosts": ["web.test"]})
    logging = ["/bin/sh", "-c", 'exec "$@" >>/var/lib/web/access.log', "sh", *site["command"]]
    team.add_service("web", **site | {"command": logging})

    def ask(status, *words):
        return a.run(databases.REDIS_CLI, "-h", status["instances"][0]["address"], *words).stdout

    assert ask(team.wait_service("cache"), "set", "key", "value") == "OK\n"
    team.wait_service("web")
    eventually(lambda: a.fetch("http://127.0.0.1", "-HHost:web.test") == "a hello")
    with Load(a, "127.0.0.1", "web.test") as load:
        earlier = {name: instance_ids(team, name) for name in ("cache", "web")}
        restart(team, "cache")
        team.edit_service("web", env=[{"name": "GREETING", "value": "again"}])
        assert ask(wait_replaced(team, "cache", earlier["cache"]), "get", "key") == "value\n"
        assert wait_replaced(team, "web", earlier["web"])["strategy"]["reason"] == "NoDataSeen"
    assert load.seen.keys() == {"200 hello", "200 again"}
    assert a.sh("cat /var/lib/web/access.log") == "listening\n" * 2


def test_a_successor_is_killed_when_the_old_instance_opens_its_data_only_then(team, rack):
    (a,) = rack.mesh("a")
    a.sh(f"install -d -m 777 {DATA}")
    team.add_service("web", **web(drainTime="1s"))
    (old,) = team.wait_service("web")["instances"]
    # It never gets healthy, so the two run side by side until something ends that.
    team.edit_service("web", command=["/bin/sleep", "1234"])

    def successor():
        return a.run("pgrep", "-fx", "/bin/sleep 1234", check=False).stdout

    first = eventually(successor)
    a.cut()  # The host must act without the operator.
    evaluate(a, old, f"globals().update(kept=open('{DATA}/db', 'w'))")
    eventually(lambda: successor() != first)
    throughout(lambda: not successor(), 3)
    a.heal()
    eventually(lambda: old["id"] not in instance_ids(team, "web"), 90)
    eventually(successor)
