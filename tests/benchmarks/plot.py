"""Draws build/performance.png from build/bench.json."""

import json

from matplotlib.figure import Figure

from tests.benchmarks.figures import FILE

FLEETS = {100: "fleet_100", 1000: "fleet", 5000: "fleet_5000"}
OURS, OTHERS = "#1f6feb", "#8c959f"


def draw_hosts(axes, hosts):
    bars = {
        "Ansible": hosts["ansible_seconds"],
        "nodemesh": hosts["change_seconds"],
        "floor": hosts["floor_seconds"],
    }
    drawn = axes.barh(list(bars), list(bars.values()), color=[OTHERS, OURS, OTHERS])
    axes.bar_label(drawn, fmt="%.1f s", padding=3)
    axes.margins(x=0.15)
    axes.set(title="One change on 50 real hosts", xlabel="seconds")


def draw_fleets(axes, figures):
    sizes = [size for size, section in FLEETS.items() if section in figures]
    for label, name, colour in (
        ("nodemesh", "change_seconds", OURS),
        ("floor", "floor_seconds", OTHERS),
    ):
        seconds = [figures[FLEETS[size]][name] for size in sizes]
        axes.loglog(sizes, seconds, "o-", label=label, color=colour)
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(title="One change on simulated agents", xlabel="agents", ylabel="seconds")
    axes.legend(frameon=False)


if __name__ == "__main__":
    figures, figure = json.loads(FILE.read_text()), Figure((9, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw_hosts(left, figures["hosts"])
    draw_fleets(right, figures)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(FILE.with_name("performance.png"), dpi=110, metadata={"Software": None})
