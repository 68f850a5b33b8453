"""Small graph data sets, written in each format, and recipes that train on them in a second."""

import gzip
import json

import networkx as nx
import numpy as np
import torch

from raytune_vlm.data.shards import read_rows
from raytune_vlm.tasks.graph.graph import from_columns
from tests.harness import ready_for

SPLITS = ("train", "validation", "test")
MODEL = {"hidden_size": 16, "layers": 2, "heads": 2, "intermediate_size": 24, "initializer_range": 0.2}


def recipe_on(folder, path, form, splits=SPLITS, source=None, **options):
    data = {s: [{"path": str(path), "format": form, "split": s, **(source or {})}] for s in splits}
    return {
        "task": "graph",
        "model": dict(MODEL),
        "graph": {"scope": 32, **options},
        "data": (data or {"train": [{"path": str(path), "format": form, **(source or {})}]})
        | {"cache": str(folder / "cache")},
        "train": {"max_steps": 4, "global_batch_size": 6, "lr": 5e-3, "min_lr": 1e-3, "eps": 1e-4},
        "output": str(folder / "run"),
    }


def rows_of(ready, split="train"):
    return [row for one in ready.sets[split] for shard in one.shards for row in read_rows(shard.uri).to_pylist()]


def read(folder, path, form, source=None, **options):
    """The preparation of one whole source, and its rows."""
    ready = ready_for(recipe_on(folder, path, form, (), source, **options))
    return ready, rows_of(ready)


def content(row):
    """A row's graph and labels, in a form that can be compared."""
    graph = from_columns(row)[0]
    return {name: part.tolist() for name, part in vars(graph).items()}, str(row["labels"])


def coloured(count=30):
    """Node-link records of coloured graphs, with a label of each kind."""
    rng, records = np.random.RandomState(0), []
    for at in range(count):
        graph = nx.gnp_random_graph(rng.randint(2, 9), 0.4, seed=at)
        for node, about in graph.nodes.items():
            about |= {"colour": str(rng.choice(["red", "sky blue", "green"])), "mass": round(rng.rand() * 4, 2)}
            about |= {"busy": int(graph.degree[node] > 1), "part": min(nx.node_connected_component(graph, node))}
        for about in graph.edges.values():
            about |= {"bond": rng.randint(2), "length": round(rng.rand(), 2)}
        reds = sum(colour == "red" for _, colour in graph.nodes(data="colour"))
        graph.graph = {"kind": ["even", "odd"][at % 2], "three": at % 3, "reds": reds, "sample_weight": 1 + at % 3}
        graph.graph |= {"flag_a": at % 2, "flag_b": None if at % 4 == 0 else int(reds > 1), "root": 0}
        split = "train" if at < count - 12 else "validation" if at < count - 5 else "test"
        records.append({"id": f"g{at}", "split": split, **nx.node_link_data(graph)})
    return records


def write_lines(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def coloured_recipe(folder, **options):
    named = {"node_attributes": "colour", "edge_attributes": "bond", "node_floats": "mass", "edge_floats": "length"}
    if options.get("objective") not in ("masked", "next_token"):
        named["labels"] = "kind"
    return recipe_on(folder, write_lines(folder / "graphs.jsonl", coloured()), "node_link", **named | options)


def write_tables(folder, tables):
    """Headerless files, gzipped where their name says so."""
    for name, rows in tables.items():
        text = "".join(",".join(map(str, np.atleast_1d(row))) + "\n" for row in rows).encode()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    return folder


def write_club(folder):
    """Zachary's karate club, which comes with networkx, as tables of nodes and edges."""
    club = nx.karate_club_graph()
    nodes = [("id", "degree", "label"), *((f"n{n}", club.degree[n], side) for n, side in club.nodes(data="club"))]
    edges = [("source", "target"), *((f"n{a}", f"n{b}") for a, b in club.edges)]
    return write_tables(folder, {"nodes.csv": nodes, "edges.csv": edges})


def write_ogb_links(folder, kind):
    """A ring of 12 nodes with chords, in the layout of ogbl-ppa, ogbl-citation2 or ogbl-wikikg2."""
    edges = np.array([(n, (n + step) % 12) for step in (1, 2) for n in range(12)])
    train, held, relations = edges[:18], edges[18:], np.arange(24) % 3
    tables = {"edge": train, "num-node-list": [12], "num-edge-list": [18], "node_year": np.arange(12) % 4}
    tables |= {"edge_reltype": relations[:18]} if kind == "wikikg2" else {}
    write_tables(folder, {f"raw/{name}.csv.gz": rows for name, rows in tables.items()})
    (folder / "split/time").mkdir(parents=True)
    for name, pairs, own in (("train", train, relations[:18]), ("valid", held, relations[18:])):
        far = (pairs[:, :1] + [5, 6, 7]) % 12
        given, negatives = {
            "ppa": ({"edge": pairs}, {"edge_neg": np.stack([pairs[:, 0], far[:, 0]], 1)}),
            "citation2": ({"source_node": pairs[:, 0], "target_node": pairs[:, 1]}, {"target_node_neg": far}),
            "wikikg2": (
                {"head": pairs[:, 0], "relation": own, "tail": pairs[:, 1]},
                {"head_neg": far, "tail_neg": far},
            ),
        }[kind]
        torch.save(given | (negatives if name == "valid" else {}), folder / f"split/time/{name}.pt")
    return folder
