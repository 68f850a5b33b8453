"""What UI-guided token selection does to click accuracy, when it drops a third of the screenshots' tokens.

It takes the folder of `gui_pages`, and trains that run a little further, with and without selection.
"""

from statistics import fmean, median

import numpy as np

from benchmarks.gui_collected import constant_click, newly_named, parser_for, shipped, trained
from benchmarks.measure import evaluated, lines_of, report, steps_of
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
    parser.add_argument("--dropped", type=float, default=1 / 3)
    parser.add_argument("--steps", type=int, default=40, help="of further training")
    parser.add_argument("--ablation", action="store_true", help="also train with components drawn by chance")
    arguments = parser.parse_intermixed_args()
    folder, data = arguments.folder, arguments.folder / "data/pages"
    task, records = shipped("gui-pages", folder).make_task(), lines_of(data / "metadata/elements-train.jsonl")
    assert isinstance(task, LanguageTask)
    images = [(data / "images" / one["img_url"]).read_bytes() for one in records[:: len(records) // 40 + 1]]
    settings, dropped = settings_for(task.tokeniser, images, arguments.dropped)
    report("selection", {**settings, "dropped": dropped})
    selecting = [f"gui.selection.{key}={value}" for key, value in settings.items()]
    further = [f"model.init_from={folder / arguments.name}", f"train.max_steps={arguments.steps}", "train.lr=2e-4"]
    further += ["train.warmup_steps=5", "train.seed=1", "data.test=[]", "eval.before=false", *arguments.overrides]
    variants = {"none": [], "graph": selecting}
    variants |= {"random": [*selecting, "gui.selection.components=random"]} if arguments.ablation else {}
    records += lines_of(data / "metadata/phrases-train.jsonl")
    for name, changes in variants.items():
        trained(shipped("gui-pages", folder, *further, *changes), run := folder / f"{arguments.name}-{name}")
        thinned = evaluated(run, run / "thinned.jsonl", "validation", *selecting, "gui.selection.in_evaluation=true")
        figures = {"clicks": len(thinned), "best_constant_click": constant_click(thinned)}
        for scored, lines in (("all_tokens", lines_of(run / "predictions.jsonl")), ("selected", thinned)):
            figures[scored] = score(lines)["click_accuracy"]
            figures[f"{scored}_new_names"] = score(newly_named(records, lines))["click_accuracy"]
        report(run.name, figures | {"median_step_seconds": median(line["seconds"] for line in steps_of(run))})


if __name__ == "__main__":
    main()
