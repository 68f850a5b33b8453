"""The benchmark of quality keeps held-out molecules from pre-training, and the test split from choosing settings."""

import json

import pytest

from benchmarks import graph_quality
from tests.graphs import write_tables
from tests.harness import join_group

TRAIN, VALIDATION, TEST = ["CCO", "CCN", "CCCl", "c1ccccc1O"], ["C1CC1O", "C1CC1N"], ["C[C@H](N)CO", "C1CCC1"]


def write_set(folder):
    from raytune_vlm.tasks.graph.readers.molecules import molecule_graph

    graphs = [molecule_graph(smiles) for smiles in TRAIN + VALIDATION + TEST]
    raw = {"num-node-list": map(len, graphs), "num-edge-list": [len(one.edges) for one in graphs]}
    for name, part in (("edge", "edges"), ("node-feat", "node_values"), ("edge-feat", "edge_values")):
        raw[name] = [row for one in graphs for row in getattr(one, part)]
    tables = {f"raw/{name}": rows for name, rows in (raw | {"graph-label": [0, 1] * 4}).items()}
    tables |= {"split/scaffold/train": range(4), "split/scaffold/valid": [4, 5], "split/scaffold/test": [6, 7]}
    tables["mapping/mol"] = ["smiles", *TRAIN, *VALIDATION, *TEST]
    write_tables(folder, {f"{name}.csv.gz": rows for name, rows in tables.items()})


@pytest.mark.parametrize(("how", "split"), [("descriptors", "validation"), ("masked", "test")])
def test_the_table_of_both_sets_after_pre_training(tmp_path, home, capsys, how, split):
    pytest.importorskip("rdkit")
    join_group(home)
    for name in ("ogbg_molesol", "ogbg_molbace"):
        write_set(tmp_path / name)
    allowed, barred = ["C" * n + "F" for n in range(1, 9)], ["CC(N)CO.Cl", "C1CC1Br", "C1CCC1"]
    write_tables(tmp_path, {"more.csv": ["smiles", *barred, "OCC", "nonsense", *allowed]})
    short = ["train.max_steps=1", "eval.before=false"]
    words = [tmp_path, "molecules", *short, "--seeds", 0, "--work", tmp_path, "--molecules", tmp_path / "more.csv"]
    words += ["--pretrain", how, "--pretrain-with", *short, "data.validation=[]"]
    graph_quality.main([*map(str, words), *["--validation"] * (split == "validation")])
    assert (tmp_path / "molecules.csv").read_text().split() == ["smiles", *TRAIN, *allowed]
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| mol")]
    expected = [["molesol", split, "rmse", "0.500"], ["molbace", split, "roc_auc", "0.500"]]
    assert [[*row[:3], row[-1]] for row in rows] == expected
    for run in (next(tmp_path.glob(f"{name}-*")) for name in graph_quality.HELD_OUT):
        assert ("test" in json.loads((run / "result.json").read_text())) == (split == "test")
        assert str(next(tmp_path.glob(f"{how}-*"))) in (run / "recipe.yaml").read_text()
