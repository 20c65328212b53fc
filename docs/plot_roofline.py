"""Draws roofline.png from the AMX table in performance.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent
CELL = re.compile(r"^\| ([\w-]+) \| (\w+) \| \d+ \| ([\d,]+) \| ([\d.]+) \| ([\d.]+) \| [^|]+ \| ([\d,]+) \|", re.M)
LIMITS = re.compile(r"counts: ([\d.]+) GB/s from DRAM.*?([\d.]+) TFLOPS")


def main() -> None:
    text = (DOCS / "performance.md").read_text()
    dram, amx = map(float, LIMITS.findall(text)[0])
    curves: dict[str, dict[str, list[tuple[float, float, float]]]] = {}
    for shape, format, ours, bandwidth, rate, peer in CELL.findall(text):
        slowdown = float(peer.replace(",", "")) / float(ours.replace(",", ""))
        point = 1e3 * float(rate) / float(bandwidth), float(rate), float(rate) / slowdown
        curves.setdefault(shape, {}).setdefault(format, []).append(point)

    figure, panels = plt.subplots(1, len(curves), figsize=(11, 4.5), sharey=True, layout="constrained")
    for panel, (shape, formats) in zip(panels, curves.items(), strict=True):
        panel.loglog([0.8, 1e3 * amx / dram, 3000], [0.8e-3 * dram, amx, amx], "k", label="roofline")
        for format, points in formats.items():
            intensity, ours, peer = zip(*points, strict=True)
            [line] = panel.plot(intensity, ours, "o-", label=format)
            panel.plot(intensity, peer, "x:", color=line.get_color())
        panel.set(title=f"{shape}; dotted: kt-kernel", xlabel="operations for each byte of weights")
    panels[0].set_ylabel("TFLOPS")
    panels[0].legend()
    figure.savefig(DOCS / "roofline.png", dpi=90)


if __name__ == "__main__":
    main()
