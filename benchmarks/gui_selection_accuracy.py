"""What UI-guided token selection does to click accuracy, when it drops a third of the screenshots' tokens.

It trains pipelines/gui-pages.yaml with and without selection on the elements that `collect` wrote into a folder.
"""

from pathlib import Path
from statistics import fmean, median

import numpy as np

from benchmarks.gui_collected import constant_click, evaluated, lines_of, parser_for, shipped, trained
from benchmarks.measure import report, steps_of
from raytune_vlm.lm.tokens import Tokeniser
from raytune_vlm.tasks.gui import uigraph
from raytune_vlm.tasks.gui.rows import graph_of
from raytune_vlm.tasks.gui.scores import score
from raytune_vlm.tasks.language import LanguageTask


def settings_for(tokeniser: Tokeniser, images: list[bytes], wanted: float) -> tuple[dict[str, float], float]:
    """The least threshold at which some ratio drops that share, with the nearest ratio; and what they drop."""
    for threshold in (1, 2, 4, 8, 16, 32, 64):
        graphs = [graph_of(tokeniser, image, threshold) for image in images]
        ratios = (np.arange(1, 21) / 20).tolist()
        shares = {ratio: fmean(1 - uigraph.kept(labels, ratio).mean() for labels in graphs) for ratio in ratios}
        if shares[1] >= wanted:
            break
    ratio = min(shares, key=lambda one: abs(shares[one] - wanted))
    return {"ratio": ratio, "threshold": threshold}, shares[ratio]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--data", type=lambda text: Path(text).absolute(), required=True, help="from `collect`")
    parser.add_argument("--dropped", type=float, default=1 / 3)
    parser.add_argument("--ablation", action="store_true", help="also train with components drawn by chance")
    arguments = parser.parse_intermixed_args()
    folder, files = (
        arguments.folder,
        {s: arguments.data / f"metadata/elements-{s}.jsonl" for s in ("train", "validation")},
    )
    common = [*(f"data.{split}.0.path={file}" for split, file in files.items()), "data.test=[]", *arguments.overrides]
    task, records = shipped("gui-pages", folder, *common).make_task(), lines_of(files["train"])
    assert isinstance(task, LanguageTask)
    images = [(arguments.data / "images" / one["img_url"]).read_bytes() for one in records[:: len(records) // 40 + 1]]
    settings, dropped = settings_for(task.tokeniser, images, arguments.dropped)
    report("selection", {**settings, "dropped": dropped})
    selecting = [f"gui.selection.{key}={value}" for key, value in settings.items()]
    variants = {"none": [], "graph": selecting}
    variants |= {"random": [*selecting, "gui.selection.components=random"]} if arguments.ablation else {}
    for name, changes in variants.items():
        result = trained(shipped("gui-pages", folder, *common, *changes), run := folder / f"{arguments.name}-{name}")
        thinned = evaluated(run, run / "thinned.jsonl", "validation", *selecting, "gui.selection.in_evaluation=true")
        figures = {"untuned": result["before"]["click_accuracy"], "best_constant_click": constant_click(thinned)}
        figures |= {"trained": result["after"]["click_accuracy"], "also_selecting": score(thinned)["click_accuracy"]}
        step = median(line["seconds"] for line in steps_of(run))
        report(f"selection in training: {name}", {"clicks": len(thinned), **figures, "median_step_seconds": step})


if __name__ == "__main__":
    main()
