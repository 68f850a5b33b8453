"""A walk covers every edge, and its tokens give the graph back."""

import subprocess
import sys
from collections import Counter

import networkx as nx
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from raytune_vlm.tasks.graph.graph import MISSING, category, make_graph
from raytune_vlm.tasks.graph.settings import GraphOptions
from raytune_vlm.tasks.graph.tokenising.decoding import decode
from raytune_vlm.tasks.graph.tokenising.pretraining import mask, next_tokens
from raytune_vlm.tasks.graph.tokenising.tokens import Tokeniser, most_positions
from raytune_vlm.tasks.graph.tokenising.vocabulary import EOS, JUMP, MASK, PAD, Vocabulary
from raytune_vlm.tasks.graph.tokenising.walks import draw_walk, eulerise

VALUES, FLOATS = st.integers(0, 2), st.sampled_from([0.0, 0.25, -0.5, 12.5, 300.0])
SEEDS = st.integers(0, 2**32)


@st.composite
def drawings(draw):
    """Nodes, arcs and whether they are directed. So few nodes make loops, parallel arcs and components common."""
    nodes = draw(st.lists(st.tuples(VALUES, VALUES, FLOATS), min_size=1, max_size=7))
    node = st.integers(0, len(nodes) - 1)
    return nodes, draw(st.lists(st.tuples(node, node, st.integers(0, 1), FLOATS), max_size=12)), draw(st.booleans())


def hard_cases(test):
    a, b = (0, 1, 0.25), (2, 1, -0.5)
    for drawing in [
        ([a], [], False),  # a single node
        ([a], [(0, 0, 1, 0.0), (0, 0, 1, 0.0), (0, 0, 0, 0.0)], True),  # self-loops
        ([a, b, a, b, a], [(0, 1, 0, 0.0), (2, 3, 1, 0.0)], False),  # components
        ([a, b, a], [(2, 0, 0, 0.0), (1, 0, 1, 0.0)], True),  # arcs from higher numbers only
        ([a, b], [(0, 1, 0, 0.0)] * 3, False),  # parallel edges that look like one walked again
        ([a, b], [(0, 1, 0, 0.0), (1, 0, 0, 0.0), (1, 0, 0, 0.0), (0, 1, 1, 12.5)], True),
    ]:
        test = example(drawing, 0)(test)
    return test


def graph_of(drawing, floats=True):
    nodes, arcs, directed = np.array(drawing[0]), np.array(drawing[1]).reshape(-1, 4), drawing[2]
    parts = {"node_floats": nodes[:, 2:], "edge_floats": arcs[:, 3:]} if floats else {}
    return make_graph(
        len(nodes), arcs[:, :2], directed, True, node_values=nodes[:, :2], edge_values=arcs[:, 2:3], **parts
    )


def as_networkx(nodes, arcs):
    """Each arc is (tail, head, two-way, attributes)."""
    graph = nx.MultiDiGraph()
    graph.add_nodes_from((at, {"about": tuple(node)}) for at, node in enumerate(nodes))
    for tail, head, two_way, about in arcs:
        graph.add_edges_from([(tail, head), (head, tail)][: 1 + (two_way and tail != head)], about=tuple(about))
    return graph


def tokeniser_for(widths=(2, 1, 1, 1), **settings):
    options = GraphOptions(**{"scope": 16, **settings})
    seen = {"node": [range(3)] * widths[0], "edge": [range(2)] * widths[1]}
    return Tokeniser(options, Vocabulary.from_text(Vocabulary.of(options, widths, seen, {}).to_text()))


@given(drawings(), SEEDS)
@hard_cases
def test_a_walk_follows_edges_covers_them_all_and_jumps_only_between_components(drawing, seed):
    graph = graph_of(drawing)
    doubled, steps = eulerise(graph)
    walk = draw_walk(graph, doubled, np.random.default_rng(seed))
    assert set(walk.nodes) == set(range(len(graph))) and len(walk.nodes) <= steps
    times = Counter(walk.edges[walk.edges >= 0])
    assert all(1 <= times[edge] <= 1 + doubled[edge] for edge in range(len(doubled)))
    for before, after, edge in zip(walk.nodes, walk.nodes[1:], walk.edges[1:], strict=False):
        assert edge < 0 or sorted(graph.edges[edge]) == sorted([before, after])
    plain = nx.MultiGraph(graph.edges.tolist())
    plain.add_nodes_from(range(len(graph)))
    assert (walk.kinds == JUMP).sum() == nx.number_connected_components(plain) - 1
    assert walk.edges[-1] < 0 or times[walk.edges[-1]] == 1  # it stops at the last new edge


STYLES = [
    {"tokens": "stacked"},
    {"tokens": "stacked", "indices": "random", "shared_vocabulary": True},
    {"tokens": "long", "indices": "ordered"},
    *({"tokens": "flat", "placement": placement} for placement in ("first", "last", "random", "all", "mix")),
    {"tokens": "flat", "scope_base": 3, "shuffle_attributes": True, "ignored_value": 0, "omit_two_way": False},
]


@pytest.mark.parametrize("style", STYLES, ids=lambda style: "-".join(map(str, style.values())))
@given(drawings(), SEEDS)
@hard_cases
def test_decoding_gives_an_isomorphic_graph_with_its_attributes(style, drawing, seed):
    tokeniser, flat = tokeniser_for(**style), style["tokens"] == "flat"  # rows take floats as vectors, not as tokens
    graph = graph_of(drawing, flat)
    doubled, steps = eulerise(graph)
    tokens = tokeniser(graph, doubled, np.random.default_rng(seed)).tokens
    assert len(tokens) <= most_positions(graph, doubled, steps, tokeniser.options)
    back = decode(tokens, tokeniser.vocabulary, tokeniser.options)
    nodes, arcs, directed = drawing
    given = as_networkx([n[: 2 + flat] for n in nodes], [(*arc[:2], not directed, arc[2 : 3 + flat]) for arc in arcs])
    found = as_networkx(
        np.hstack([back.node_values, back.node_floats]),
        zip(*back.edges.T, back.two_way, np.hstack([back.edge_values, back.edge_floats]), strict=True),
    )

    def same_arcs(a, b):
        return sorted(one["about"] for one in a.values()) == sorted(one["about"] for one in b.values())

    assert nx.is_isomorphic(given, found, lambda a, b: a == b, same_arcs)


@pytest.mark.parametrize("style", ["stacked", "long"])
@given(drawings(), SEEDS)
@hard_cases
def test_rows_without_the_type_slot_still_tell_jumps_from_edges(style, drawing, seed):
    graph, tokeniser = graph_of(drawing, False), tokeniser_for(tokens=style, type_slot=False)
    doubled, steps = eulerise(graph)
    written = tokeniser(graph, doubled, np.random.default_rng(seed))
    assert written.tokens.shape[1] == 1 + 2 + 1
    assert len(written.tokens) <= most_positions(graph, doubled, steps, tokeniser.options)
    back = decode(written.tokens, tokeniser.vocabulary, tokeniser.options)
    assert back.node_values[written.walk.ranks].tolist() == graph.node_values.tolist()
    assert set(map(frozenset, back.edges.tolist())) == set(map(frozenset, written.walk.ranks[graph.edges].tolist()))


_WALKS = """
import sys
sys.modules["numba"] = None
from raytune_vlm.tasks.graph.tokenising import kernels
from tests.tasks.graph.test_walks import some_walks
print(kernels.COMPILED, some_walks())
"""


def some_walks():
    edges = (np.random.RandomState(seed).randint(12, size=(3 * seed, 2)) for seed in range(10))
    graphs = [make_graph(12, one) for one in edges]
    return [[part.tolist() for part in draw_walk(one, eulerise(one)[0], np.random.default_rng(0))] for one in graphs]


def test_without_numba_the_walks_are_the_same():
    printed = subprocess.run([sys.executable, "-c", _WALKS], capture_output=True, text=True, check=True).stdout
    assert printed == f"False {some_walks()}\n"


def test_a_chain_is_numbered_cyclically_and_walked_anew_for_each_seed():
    chain, tokeniser = (
        make_graph(3, np.array([[0, 1], [1, 2]]), False),
        tokeniser_for((0,) * 4, tokens="flat", scope=256),
    )

    def text(seed):
        tokens = tokeniser(chain, eulerise(chain)[0], np.random.default_rng(seed)).tokens
        return " ".join(tokeniser.vocabulary.tokens[token] for token in tokens[:, 0])

    texts = [text(seed) for seed in range(3000)]
    assert {"255 0 255 1", "7 8 9"} <= set(texts) and text(5) == texts[5]


def test_few_more_edges_are_doubled_than_exact_matching_doubles():
    ours = exact = 0
    for seed in range(12):
        graph = (
            nx.connected_watts_strogatz_graph(24, 4, 0.5, seed=seed)
            if seed % 2
            else nx.random_labeled_tree(24, seed=seed)
        )
        ours += len(graph.edges) + eulerise(make_graph(24, np.array(graph.edges), False))[0].sum()
        exact += nx.eulerize(graph).number_of_edges()
    assert exact <= ours <= 1.03 * exact


def test_the_vocabulary_keeps_any_word_and_blanks_what_it_never_saw():
    words = {}
    codes = [category(value, words) for value in ("a b\nc#1", "Na", "1" * 20, -7, "3.0")]
    made = Vocabulary.of(GraphOptions(), [1, 0, 0, 0], {"node": [codes], "edge": []}, words)
    values = np.array([*codes, 4, category("new", {}), MISSING])[:, None]
    tokens = Vocabulary.from_text(made.to_text()).look_up("node", values)[:, 0]
    spelt = ["a%20b%0Ac%231", "Na", "1" * 20, "-7", "3"]
    assert [made.tokens[token] for token in tokens] == [*(f"node#0#{word}" for word in spelt), *["node#0"] * 3]


RING = ([(at % 3, 0, 0.0) for at in range(8)], [(at, (at + 1) % 7, at % 2, 0.0) for at in range(7)], False)


@pytest.mark.parametrize("style", ["stacked", "long", "flat"])
def test_the_suffix_repeats_the_targets_and_is_not_predicted(style):
    graph, tokeniser = graph_of(RING, False), tokeniser_for(tokens=style)
    written = tokeniser(graph, eulerise(graph)[0], np.random.default_rng(0), (5, 2), relation=1)
    suffix = written.tokens[written.walked + (style != "flat") :]
    assert suffix[[0, -1], 0].tolist() == written.tokens[written.first_places()[[5, 2]], 0].tolist()
    assert tokeniser.vocabulary.ids["edge#0#1"] in suffix[1]
    places, wanted = next_tokens(written)
    assert (wanted[:-1] == written.tokens[places[1:]]).all() and (wanted[-1] == EOS).all()
    assert len(places) == written.walked


@pytest.mark.parametrize("style", ["stacked", "long"])
@pytest.mark.parametrize("ratio", ["power", "cosine", 0.25])
def test_masking_hides_every_visit_of_a_chosen_node(style, ratio):
    graph = graph_of(([(1, 1, 0.0)] * 8, [(0, leaf, 0, 0.0) for leaf in range(1, 8)], False), False)
    tokeniser, shares = tokeniser_for(tokens=style, objective="masked", mask_ratio=ratio, mask_shares=(1, 0, 0)), []
    for seed in range(300):
        written = tokeniser(graph, eulerise(graph)[0], rng := np.random.default_rng(seed))
        before = written.tokens.copy()
        places, wanted, _ = mask(written, tokeniser.options, len(tokeniser.vocabulary), rng)
        assert (wanted == before[places]).all() and np.isin(written.tokens[places], (MASK, PAD)).all()
        hidden = set(written.nodes[places]) - {-1}
        assert not hidden & set(np.delete(written.nodes, places))
        assert (np.delete(written.tokens, places, 0) == np.delete(before, places, 0)).all()
        shares.append(len(hidden) / 8)
    assert np.mean(shares) == pytest.approx({"power": 0.5, "cosine": 2 / np.pi}.get(ratio, ratio), abs=0.05)
