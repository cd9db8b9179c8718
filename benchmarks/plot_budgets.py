"""Draw docs/budgets.png from the table of budgets in docs/benchmarks.md: `python -m benchmarks.plot_budgets`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
COLORS = {"Ours": "#2272b4", "AutoGluon": "#d9730d"}
PUBLISHED_SECONDS = 4 * 3600


def read_budget_table() -> list[dict[str, str]]:
    section = (DOCS_DIRECTORY / "benchmarks.md").read_text(encoding="utf-8").partition("## Error against time")[2]
    table = next(paragraph for paragraph in section.split("\n\n") if paragraph.startswith("|"))
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    rows = [row for row in read_budget_table() if row["AutoGluon, 60 s"]]
    figure = Figure(figsize=(3.4 * len(rows), 3), layout="constrained")
    for axes, row in zip(figure.subplots(1, len(rows)), rows, strict=True):
        for name, color in COLORS.items():
            runs = [(re.fullmatch(rf"{name}, (\d+) s", column), error) for column, error in row.items()]
            points = [(int(match[1]), float(error)) for match, error in runs if match]
            axes.plot(*zip(*points, strict=True), "o-", color=color, label=f"{name}, 2 cores")
        if published_error := row["AutoGluon, 4 h"]:
            label = "AutoGluon, 8 cores, published"
            axes.plot(
                PUBLISHED_SECONDS, float(published_error), "D", color=COLORS["AutoGluon"], mfc="white", label=label
            )
        axes.set(title=row["Table"], xscale="log", xlabel="Budget", xlim=(20, 1.6 * PUBLISHED_SECONDS))
        axes.set_xticks([30, 300, 3600, PUBLISHED_SECONDS], ["30 s", "5 min", "1 h", "4 h"])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Error")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(DOCS_DIRECTORY / "budgets.png", dpi=110)


if __name__ == "__main__":
    main()
