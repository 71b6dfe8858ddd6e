"""What runs: the image, the command, the user, capabilities, limits and the way to stop it."""

import shlex
import signal
from math import ceil

from nodemesh.compose.reading import values
from nodemesh.compose.reading.nodes import Node
from nodemesh.compose.reading.project import located, shown
from nodemesh.compose.service import Service

# No such registry can exist. A bare name would be pulled from a stranger on Docker Hub.
_NO_REGISTRY = "registry.invalid"
# Every container has these. Files list them after `cap_drop: [ALL]`.
_DEFAULT_CAPABILITIES = (
    *("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "SETFCAP"),
    *("SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
)


def duration(seconds: float) -> str:
    """In whole seconds, since nodemesh takes nothing below one."""
    minutes, rest = divmod(max(ceil(seconds), 1), 60)
    return f"{minutes}m" if not rest else f"{minutes * 60 + rest}s"


def _build_command(build: Node, image: str) -> str:
    context = build["context"] or build.holding(".")
    remote = "://" in context.text or context.text.startswith("git@")
    folder = context.text if remote else shown(located(context))
    words = ["docker", "build", "--push", "-t", image]
    if file := build["dockerfile"].text:
        words += ["-f", file if remote or file.startswith("/") else f"{folder}/{file}"]
    if target := build["target"].text:
        words += ["--target", target]
    for name, value in build["args"].items():
        # A value from a variable may be a token, which does not belong in a log.
        words += ["--build-arg", f"{name}={value.text}" if value and not value.variables else name]
    return shlex.join([*words, folder])


def _tagged(image: str) -> str:
    return image if ":" in image else f"{image}:latest"


def _built_images(service: Service) -> set[str]:
    """One service often builds an image that others name too, perhaps in a profile of its own."""
    others = service.shared.project.root["services"].children
    return {_tagged(other["image"].text) for other in others if other["build"]}


def _image(service: Service) -> None:
    node, prefix = service.node, service.shared.image_prefix
    image, build = node["image"].text, node["build"]
    if not (image or build):
        raise node.error("needs `image` or `build`")
    if "/" not in image and (build or _tagged(image) in _built_images(service)):
        image = f"{prefix or _NO_REGISTRY}/{image or service.name}"
    if build:
        advice = f"run `{_build_command(build, image)}`"
        if image.startswith(f"{_NO_REGISTRY}/"):
            advice = f"pass --image-prefix REGISTRY/PATH, or replace {image} in the manifest"
        service.notes.add(build, f"nodemesh builds no image; {advice}")
    if why := service.refusal({"image": image}):
        raise (node["image"] or build).error(why.removeprefix("image "))
    service.spec["image"] = image


def _command(service: Service) -> None:
    """Compose's `entrypoint` and `command` are a Pod's `command` and `args`."""
    entrypoint, command = service.node["entrypoint"], service.node["command"]
    program, arguments = (values.words(node, service.notes) for node in (entrypoint, command))
    if program in ([], [""]):  # The image's entrypoint is cleared.
        if arguments:
            service.put(command, command=arguments)
        else:
            service.notes.leave_out(entrypoint, "it is empty, and so needs a `command` beside it")
        return
    if program:
        service.put(entrypoint, command=program)
    if arguments is not None:
        service.put(command, args=arguments)


def _stop(service: Service) -> None:
    if given := service.node["stop_signal"]:
        names = {str(number.value): number.name for number in signal.Signals}
        name = names.get(given.text) or f"SIG{given.text.upper().removeprefix('SIG')}"
        service.put(given, stop={"signal": name})
    if grace := service.node["stop_grace_period"]:
        service.put(grace, stop={"gracePeriod": duration(values.seconds(grace))})


def _capabilities(service: Service) -> None:
    added = service.node["cap_add"]
    for entry in added.entries():
        name = entry.required.upper().removeprefix("CAP_")
        if name == "ALL":
            service.notes.leave_out(entry, "name each capability that the program needs")
        elif name not in (*_DEFAULT_CAPABILITIES, *service.spec.get("capabilities", ())):
            service.append(entry, "capabilities", name)
    if "capabilities" in service.spec:
        service.notes.add(added, "it starts only where the agent runs with `--allow capabilities`")


def _memory(node: Node) -> int | str:
    size = values.size(node)
    units = (("Gi", 2**30), ("Mi", 2**20), ("Ki", 2**10))
    return next((f"{size // n}{unit}" for unit, n in units if size and not size % n), size)


def _cpu(node: Node) -> int | str:
    millicores = values.millicores(node)
    return f"{millicores}m" if millicores % 1000 else millicores // 1000


def _processes(node: Node) -> int | str:
    return max(values.integer(node), 0)


def _resources(service: Service) -> None:
    node, resources = service.node, service.node["deploy"]["resources"]
    limits, reserved = resources["limits"], resources["reservations"]
    for section, field, read, places in (
        ("requests", "memory", _memory, (node["mem_reservation"], reserved["memory"])),
        ("requests", "cpu", _cpu, (reserved["cpus"],)),
        ("limits", "memory", _memory, (node["mem_limit"], limits["memory"])),
        ("limits", "cpu", _cpu, (node["cpus"], limits["cpus"])),
        ("limits", "processes", _processes, (node["pids_limit"], limits["pids"])),
    ):
        given = [place for place in places if place]
        if len(set(map(read, given))) > 1:
            raise given[0].error(f"differs from {given[1].path}; keep one of the two")
        if given and (amount := read(given[0])):  # Zero stands for no limit.
            service.put(given[0], resources={section: {field: amount}})


def convert(service: Service) -> None:
    _image(service)
    _command(service)
    for key, field in (("user", "user"), ("working_dir", "workingDir")):
        if (node := service.node[key]).text:
            service.put(node, **{field: node.text})
    service.node["init"].boolean()  # Every container has an init process.
    _capabilities(service)
    _resources(service)
    _stop(service)
