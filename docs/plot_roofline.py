"""Draws roofline.png from roofline.csv, the AMX measurements that performance.md sums up. Needs matplotlib."""

import csv
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent
DRAM_GB_PER_S, AMX_TFLOPS = 155.0, 33.45  # the limits that were read in the same run


def main() -> None:
    curves: dict[str, dict[str, list[tuple[float, float, float]]]] = {}
    for row in csv.DictReader((DOCS / "roofline.csv").read_text().splitlines()):
        rate, slowdown = float(row["tflops"]), float(row["peer_us"]) / float(row["us"])
        point = 1e3 * rate / float(row["gb_per_s"]), rate, rate / slowdown
        curves.setdefault(row["shape"], {}).setdefault(row["format"], []).append(point)

    roofline = [0.8, 1e3 * AMX_TFLOPS / DRAM_GB_PER_S, 3000], [0.8e-3 * DRAM_GB_PER_S, AMX_TFLOPS, AMX_TFLOPS]
    figure, panels = plt.subplots(1, len(curves), figsize=(11, 4.5), sharey=True, layout="constrained")
    for panel, (shape, formats) in zip(panels, curves.items(), strict=True):
        panel.loglog(*roofline, "k", label="roofline")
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
