"""Users with few rights."""

from pathlib import Path

import yaml

from tests.support.waiting import eventually


def kubeconfig_of(team, role, folder):
    """That of an account which has this ClusterRole in the team's namespace, or no role."""
    name = role or "nobody"
    team.kubectl("create", "serviceaccount", name)
    config = yaml.safe_load(Path(team.kube.kubeconfig).read_text())
    config["users"][0]["user"] = {"token": team.kubectl("create", "token", name).stdout.strip()}
    (path := folder / name).write_text(yaml.safe_dump(config))
    if role:
        account = f"{team.namespace}:{name}"
        bind = (f"--clusterrole={role}", f"--serviceaccount={account}")
        team.kubectl("create", "rolebinding", name, *bind)
        allowed = ("auth", "can-i", "list", "meshnodes", f"--as=system:serviceaccount:{account}")
        eventually(lambda: team.kubectl(*allowed, check=False).returncode == 0)
    return path
