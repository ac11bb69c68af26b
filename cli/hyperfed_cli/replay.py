"""Runs a replay for the command line: reads the trace, shows progress and draws the plot."""

from pathlib import Path

from rich.progress import MofNCompleteColumn, Progress

from hyperfed.errors import InvalidError
from hyperfed.fleet import load_fleet
from hyperfed.jsontypes import Json
from hyperfed_cli.output import complain, live_console
from hyperfed_cli.traces import read_trace
from hyperfed_hub.dryrun.replay import Replay, Sample
from hyperfed_hub.scheduler.scheduler import HOLD_AFTER

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def run_replay(
    trace: Path, fleet: Path, *, split: bool, plot: Path | None, hold_after: float | None
) -> Json:
    if plot and plot.suffix.lower() not in _PLOT_FORMATS:
        raise InvalidError(f"the plot's name must end in {', '.join(_PLOT_FORMATS)}")
    if plot and not plot.parent.is_dir():
        raise InvalidError(f"there is no folder {plot.parent} for the plot")
    jobs = read_trace(trace, complain)
    patience = HOLD_AFTER if hold_after is None else hold_after
    replay = Replay(load_fleet(fleet), jobs, split=split, hold_after=patience)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = live_console()
    hidden = not console.is_terminal
    with Progress(*columns, console=console, refresh_per_second=4, disable=hidden) as progress:
        task = progress.add_task("Jobs started", total=len(jobs))
        for started in replay.run():
            progress.update(task, completed=started)
    result = replay.result()
    if result["neverStarted"]:
        complain(
            f"warning: {result['neverStarted']} of the jobs never fit; the waits leave them out"
        )
    if plot:
        _draw(replay.samples, replay.gpus, plot)
    return result


def _draw(samples: list[Sample], gpus: int, path: Path) -> None:
    from matplotlib.figure import Figure

    span = samples[-1].time - samples[0].time
    unit, length = ("days", 86400) if span > 3 * 86400 else ("hours", 3600)
    times = [(sample.time - samples[0].time) / length for sample in samples]
    figure = Figure(figsize=(10, 6), layout="constrained")
    use, queue = figure.add_subplot(2, 1, 1), figure.add_subplot(2, 1, 2)
    queue.sharex(use)
    use.step(times, [sample.gpus_used for sample in samples], where="post", linewidth=0.8)
    use.axhline(gpus, color="grey", linestyle="--", linewidth=0.8, label=f"fleet: {gpus} GPUs")
    use.set(ylabel="GPUs in use", ylim=(0, gpus * 1.15 + 1))
    use.legend(loc="upper right")
    waiting = [sample.waiting for sample in samples]
    queue.step(times, waiting, where="post", linewidth=0.8, color="tab:orange")
    queue.set(ylabel="Jobs waiting", xlabel=f"Time ({unit})", ylim=(0, None))
    figure.savefig(path, dpi=120)
