"""Tables and a plot of the times."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import geometric_mean

OURS, CANDLE = "candle-sparse", "Candle"
DENSE = (CANDLE, "cuBLAS", "MKL", "OpenBLAS")

# For each case, the seconds of each library.
Times = dict[str, dict[str, float]]
Seconds = dict[str, float]
# For each pattern or rule, and each batch, the times of every shape.
Cells = dict[str, dict[int, list[Seconds]]]


def cells_of(times: Times, kind: str) -> Cells:
    cells: Cells = defaultdict(lambda: defaultdict(list))
    for case, seconds in times.items():
        if case.startswith(kind):
            _, name, _, _, batch = case.split()
            cells[name][int(batch)].append(seconds)
    return cells


def speed_up(shapes: list[Seconds], library: str, over: Iterable[str]) -> float:
    """The mean over the shapes, against whichever of some libraries is the fastest at each."""
    return geometric_mean(min(times[peer] for peer in over if peer in times) / times[library] for times in shapes)


def peers_in(shapes: list[Seconds]) -> list[str]:
    return [library for library in shapes[0] if library != OURS]


def print_table(title: str, cells: Cells, text: Callable[[list[Seconds]], str]) -> None:
    for index, (name, row) in enumerate(cells.items()):
        if index == 0:
            print(f"\n{title}\n\n| batch |", " | ".join(map(str, row)), "|\n|" + "---|" * (len(row) + 1))
        print(f"| {name} |", " | ".join(map(text, row.values())), "|")


def print_tables(times: Times) -> None:
    def over_all(shapes: list[Seconds]) -> str:
        return f"{speed_up(shapes, OURS, peers_in(shapes)):.2f}"

    def over_sparse(shapes: list[Seconds]) -> str:
        sparse = [peer for peer in peers_in(shapes) if peer not in DENSE]
        return f"{speed_up(shapes, OURS, sparse):.2f}" if sparse else "-"

    layers = cells_of(times, "layer")
    print_table(
        "SparseLinear over the fastest dense library", layers, lambda shapes: f"{speed_up(shapes, OURS, DENSE):.2f}"
    )
    print_table("SparseLinear over the sparse library", layers, over_sparse)
    print_table("SparseLinear over the fastest library of all", layers, over_all)
    print_table("SparseInputLinear over the fastest library", cells_of(times, "inputs"), over_all)
    print_table("The decoder over the fastest library", cells_of(times, "decoder"), over_all)
    print()
    for case, seconds in times.items():
        if case.startswith(("top-k", "graph")):
            (peer,) = peers_in([seconds])
            print(f"{case}: {1e6 * seconds[OURS]:.1f} us, {seconds[peer] / seconds[OURS]:.2f} times as fast as {peer}")
        elif case.startswith("algebra"):
            size, unit = (1e6, "MB") if case.endswith("bytes") else (1e-3, "ms")
            ratios = (f"; {peer} takes {seconds[peer] / seconds[OURS]:.2f} times that" for peer in peers_in([seconds]))
            print(f"{case}: {seconds[OURS] / size:.2f} {unit}{''.join(ratios)}")


def plot(times: Times, path: Path) -> None:
    from matplotlib.figure import Figure

    layers = cells_of(times, "layer")
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    panels = figure.subplots(2, -(-len(layers) // 2), sharex=True, sharey=True, squeeze=False)
    for panel, (pattern, row) in zip(panels.flat, layers.items(), strict=False):
        sparse = [library for library in row[min(row)][0] if library not in DENSE]
        for library in sparse:
            batches = [batch for batch, shapes in row.items() if library in shapes[0]]
            ratios = [speed_up(row[batch], library, DENSE) for batch in batches]
            panel.plot(batches, ratios, "o-", label=library, color="C0" if library == OURS else "C1", markersize=4)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(title=pattern, xscale="log")
        panel.set_xticks(list(row), map(str, row), fontsize=8)
        panel.minorticks_off()
        panel.legend(fontsize=8)
    panels[0, 0].set_ylim(bottom=0)
    figure.supxlabel("batch")
    figure.supylabel("speed-up over the fastest dense library")
    figure.savefig(path, dpi=90)
