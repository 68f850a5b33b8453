"""The five guarantees for graphs, and each kind of target through the real loop."""

import json
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from pytest import approx

import raytune_vlm
from raytune_vlm.data.plan import Plan
from raytune_vlm.errors import UserError
from raytune_vlm.jobs.run.saved import trained_recipe
from raytune_vlm.tasks.graph.modeling.network import GraphConfig, GraphTransformer
from raytune_vlm.tasks.graph.settings import GraphModelSettings
from raytune_vlm.tasks.protocol import Sample
from raytune_vlm.tasks.steps import StepMaker
from raytune_vlm.training.evaluation import Scorer
from raytune_vlm.training.journal import curves, read_metrics
from tests import graphs
from tests.harness import fit, join_group, on_two_ranks, read_run, ready_for, scores_of, stop_at

pytestmark = pytest.mark.slow

VALIDATION = [f"g{at}" for at in range(18, 25)]
NO_ATTRIBUTES = [f"graph.{name}=[]" for name in ("edge_attributes", "node_floats", "edge_floats")]
MIXED = {"task_ratio": 0.7, "walks": 2}  # both heads, weights, categories and raw vectors


@pytest.fixture(scope="module")
def folder(home, tmp_path_factory):
    join_group(home)
    return tmp_path_factory.mktemp("graphs")


@pytest.fixture(scope="module")
def recipe(folder):
    made = graphs.coloured_recipe(folder, **MIXED)
    made["model"] |= {"pooling": "mean", "layer_scale": 0.8}
    return made


@pytest.fixture(scope="module")
def usual(recipe):
    return fit(recipe)


@pytest.fixture(scope="module")
def pretrained(folder):
    return fit(graphs.coloured_recipe(folder, objective="masked"))


def assert_same(run, other):
    assert run.curve() == approx(other.curve(), abs=2e-5)
    assert run.curve("grad_norm") == approx(other.curve("grad_norm"), rel=1e-3)
    torch.testing.assert_close(run.weights(), other.weights(), atol=3e-5, rtol=1e-3)
    assert [one["id"] for one in run.predictions()] == VALIDATION
    assert [one["prediction"] for one in run.predictions()] == approx(
        [p["prediction"] for p in other.predictions()], abs=1e-4
    )


def predicted(recipe, *overrides, split="validation", labelled=True):
    """What `evaluate` and `predict` compute, without their Ray pipeline."""
    ready = ready_for(recipe, *overrides, names=[split], labelled=labelled)
    step = StepMaker(ready.task, Plan.once(ready.sets[split], 1000), 0, 1, 100, training=False)(1)
    return Scorer(ready.task, torch.device("cpu"), "fp32", True, 1)(step).in_order()


@pytest.mark.parametrize("backbone", ["llama", "gpt2"])
def test_each_activation_gives_a_model_of_its_own(recipe, backbone):
    names = get_args(get_args(GraphModelSettings.model_fields["activation"].annotation)[0])
    common = f"model.backbone={backbone}", "model.initializer_range=0.5"
    assert len({scores_of(recipe, *common, f"model.activation={name}")["loss"] for name in names}) == len(names)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("backbone", ["llama", "gpt2"])
def test_packed_blocks_equal_the_stock_model_on_each_sequence(backbone, causal):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 20}
    config = GraphConfig(**sizes, intermediate_size=64, backbone=backbone, causal=causal, initializer_range=0.3)
    net = GraphTransformer(config).eval()
    if backbone == "llama":
        stock, names = tf.LlamaModel(tf.LlamaConfig(**sizes, intermediate_size=64)), {"inputs.tokens": "embed_tokens"}
    else:
        stock = tf.GPT2Model(tf.GPT2Config(**sizes, activation_function="silu"))
        names = {"inputs.tokens": "wte", "inputs.positions": "wpe", "layers.": "h.", "input_layernorm": "ln_1"}
        names |= {"post_attention_layernorm": "ln_2", "self_attn": "attn", "norm.": "ln_f."}
    weights = net.state_dict()
    for ours, theirs in names.items():
        weights = {name.replace(ours, theirs): value for name, value in weights.items()}
    stock.eval().load_state_dict(weights)
    lengths, tokens = torch.tensor([5, 1, 9]), torch.randint(1, 20, (15, 1))
    expected = [
        stock(ids.T, attention_mask=None if causal else torch.zeros(1, 1, len(ids), len(ids))).last_hidden_state[0]
        for ids in tokens.split(lengths.tolist())
    ]
    torch.testing.assert_close(net.states(tokens, lengths, lengths), torch.cat(expected), atol=1e-5, rtol=1e-4)


def test_the_default_run_equals_a_plain_loop_over_single_graphs(recipe, usual):
    """Of the product this takes the tokens and the blocks, one graph at a time; pooling and losses are its own."""
    task, plan = usual.loop.task, usual.loop.plan
    torch.manual_seed(0)
    net = GraphTransformer(GraphConfig(**task.spec.config()))
    optimizer, records = torch.optim.AdamW(net.parameters(), eps=1e-4, weight_decay=0), graphs.coloured()
    for line in usual.lines():
        step = StepMaker(task, plan, 0, 1, 1, training=True)(line["step"])
        labels, weights, tokens, count = 0, 0, 0, 0
        for batch in step.batches:
            about = records[int(step.samples[batch.members[0]]["id"][1:])]["graph"]
            given = {
                name: torch.from_numpy(batch.arrays[name])
                for name in ("tokens", "lengths", "spans", "vectors", "vector_at")
            }
            hidden, label = net.states(**given), torch.tensor(int(about["kind"] == "odd"))
            labels += about["sample_weight"] * F.cross_entropy(net.heads["task"](hidden).mean(0), label)
            logits = net.heads["vocabulary"](net.heads["slots"](hidden[:-1]).view(-1, 16))
            tokens += F.cross_entropy(logits, given["tokens"][1:].ravel(), reduction="sum")
            weights, count = weights + about["sample_weight"], count + len(logits)
        optimizer.zero_grad()
        (loss := 0.7 * labels / weights + 0.3 * tokens / count).backward()
        assert line["loss"] == approx(loss.item(), abs=2e-5)
        assert line["grad_norm"] == approx(float(torch.nn.utils.clip_grad_norm_(net.parameters(), 1)), rel=1e-3)
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()
    torch.testing.assert_close(usual.weights(), net.state_dict(), atol=3e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        "fast.packing=false fast.label_logits=false fast.fused_layers=false",
        "scale.micro_batch_tokens=20 scale.zero=2",
        "scale.gradient_checkpointing=true scale.zero=3",
    ],
)
def test_speed_and_layout_change_no_result(recipe, usual, change):
    assert_same(fit(recipe, *change.split()), usual)


def test_two_ranks_change_no_result_and_one_resumes_what_they_began(recipe, usual, folder):
    jobs = {"zero3": ("scale.zero=3", None), "begun": ("scale.zero=2", 2)}
    small = "scale.micro_batch_tokens=30"  # so that one rank runs fillers
    on_two_ranks(folder, [(recipe, [zero, small, f"output={folder / n}"], stop) for n, (zero, stop) in jobs.items()])
    assert_same(read_run(folder / "zero3"), usual)
    assert_same(fit(recipe, f"output={folder / 'begun'}"), usual)


def test_an_interrupted_run_with_every_random_choice_ends_the_same(folder):
    recipe = graphs.recipe_on(
        folder, graphs.write_club(folder / "club"), "edge_list", level="edge", node_floats="degree"
    )
    recipe["model"] |= {f"{at}_dropout": 0.2 for at in ("attention", "embed", "float", "mlp", "path", "head")}
    more = "train.ema=0.5", "eval.every=2", "graph.neighbours=[[1, 3], [2, 2]]", "train.best_metric=roc_auc"
    whole, begun = fit(recipe, *more), fit(recipe, *more, signal=stop_at(3))
    resumed = fit(recipe, *more, f"output={begun.folder}")
    assert begun.result["status"] == "interrupted"
    assert (resumed.curve(), resumed.outcome(), resumed.predictions()) == (
        whole.curve(),
        whole.outcome(),
        whole.predictions(),
    )


@pytest.mark.parametrize("place", ["attention", "embed", "float", "mlp", "path", "head"])
def test_each_dropout_acts_in_training_only(usual, place):
    task = usual.loop.task
    inputs = usual.loop.engine.model.on_device(StepMaker(task, usual.loop.plan, 0, 1, 999, True)(1).batches[0])
    net = GraphTransformer(GraphConfig(**task.spec.config() | {f"{place}_dropout": 0.5}))
    assert not torch.equal(net(**inputs)["labels"], net(**inputs)["labels"])
    assert torch.equal(net.eval()(**inputs)["labels"], net(**inputs)["labels"])


def test_a_prompt_of_another_kind_of_graph_is_refused(usual):
    with pytest.raises(UserError, match="has 9 categorical node column"):
        raytune_vlm.predict(usual.folder, ["graph.node_attributes=[]", *NO_ATTRIBUTES], prompt="CCO")


def test_the_average_is_scored_beside_the_plain_weights(recipe, usual):
    run = fit(recipe, "train.ema=0.9")
    assert run.curve("plain") == [approx(scores) for scores in usual.curve("validation")[1:]]
    assert run.result["plain"] == approx(usual.result["after"]) and run.result["after"] != run.result["plain"]
    assert "plain" not in usual.result


def test_walks_are_redrawn_each_epoch_and_fixed_in_evaluation(usual):
    def tokens(step, training):
        made = StepMaker(usual.loop.task, usual.loop.plan, 0, 1, 1, training)(step)
        return {made.samples[batch.members[0]]["id"]: batch.arrays["tokens"].tolist() for batch in made.batches}

    for training in (True, False):
        first, again = tokens(1, training) | tokens(2, training) | tokens(3, training), tokens(4, training)
        assert [again[name] != first[name] for name in again] == [training] * 6


def test_a_prediction_averages_its_walks_whatever_is_asked_beside_it(usual):
    records, found = graphs.coloured()[18:25], {}
    for walks in (1, 5):
        predictor = raytune_vlm.load_predictor(usual.folder, [f"graph.walks={walks}"])
        found[walks] = [one.value for one in predictor.predict(records)]
        assert [predictor.predict([record])[0].value for record in records] == approx(found[walks], abs=1e-5)
    assert found[5] != approx(found[1], abs=1e-3)
    scored = predicted(trained_recipe(usual.folder)[0], "graph.walks=5")
    assert [one["prediction"] for one in scored] == approx(found[5], abs=1e-5)
    collator, row = predictor.task.collator, graphs.rows_of(ready_for(trained_recipe(usual.folder)[0]), "validation")[0]
    drawn = collator.draw(0, Sample(row, (0,), None), training=False)
    alone = [collator._batch([replace(drawn, visits=[visit])], False) for visit in drawn.visits]
    with torch.no_grad():
        logits = torch.cat([predictor.model.net(**predictor.model.on_device(batch))["labels"] for batch in alone])
    assert len(logits.unique(dim=0)) > 1 and float(logits.mean(0).softmax(0)[1]) == approx(found[5][0], abs=1e-5)


def test_label_names_are_saved_given_with_predictions_and_held_to(folder, tmp_path):
    recipe = graphs.coloured_recipe(folder, labels="flag_*")
    run, names = fit(recipe), ["flag_a", "flag_b"]
    assert json.loads((run.folder / "model/graph.json").read_text())["label_names"] == names
    assert [one["label_names"] for one in run.predictions()] == [names] * 7
    raytune_vlm.export(run.folder, tmp_path / "exported")
    saved, record = recipe | {"model": {"name": str(tmp_path / "exported")}}, graphs.coloured()[0] | {"graph": {}}
    assert raytune_vlm.predict(saved, prompt=json.dumps(record))[0]["label_names"] == names
    swapped = "graph.labels=[flag_b, flag_a]"
    with pytest.raises(UserError, match="has the labels flag_b, flag_a, but the model has flag_a, flag_b"):
        predicted(saved, swapped)
    assert ready_for(saved).task.spec.keeps_head() and not ready_for(saved, swapped).task.spec.keeps_head()


TARGETS = {
    "multi-class flat gpt2": ({"labels": "three", "tokens": "flat"}, {"backbone": "gpt2"}, ["accuracy"]),
    "multi-label long": ({"labels": "flag_*", "tokens": "long"}, {"aggregation": "sum"}, ["roc_auc"]),
    "two regressions": ({"labels": ["reds", "flag_b"], "objective": "regression"}, {"pooling": "sum"}, ["rmse"]),
    "l1 at a root": ({"labels": "reds", "objective": "regression", "loss": "l1", "level": "node"}, {}, ["mae"]),
    "no type slot": ({"labels": "three", "type_slot": False, "task_ratio": 0.5}, {}, ["accuracy"]),
    "auc": ({"loss": "auc", "negatives": 2}, {"head_layers": [8]}, ["roc_auc", "average_precision"]),
    "all nodes": ({"labels": "busy", "level": "all_nodes", "walks": 2}, {}, ["accuracy"]),
    "clustering": ({"labels": "part", "level": "all_nodes", "objective": "clustering"}, {}, ["cluster_recall"]),
    "next token": ({"objective": "next_token", "tokens": "flat"}, {}, []),
    "masked": ({"objective": "masked", "tokens": "long", "mask_shares": [0.6, 0.2, 0.2]}, {}, []),
}


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_is_learnt_and_the_saved_model_repeats_its_predictions(folder, name):
    options, model, metrics = TARGETS[name]
    recipe = graphs.coloured_recipe(folder, **options)
    recipe["model"] |= model
    recipe["data"] |= {"validation": recipe["data"]["train"], "test": []}
    run = fit(recipe, "train.max_steps=12", "train.global_batch_size=18", "eval.every=12")
    assert run.result["after"]["loss"] < 0.95 * run.result["before"]["loss"]
    assert all(np.isfinite(run.result["after"][metric]) for metric in metrics)
    again = predicted(trained_recipe(run.folder)[0])
    assert [one["target"] for one in again] == [one["target"] for one in run.predictions()]
    found, expected = (np.hstack([one["prediction"] for one in rows]) for rows in (again, run.predictions()))
    assert found == approx(expected, abs=1e-4)


@pytest.mark.parametrize("tokens", [8, 1024])
def test_the_auc_loss_of_a_split_is_over_all_its_pairs_however_it_is_batched(folder, tokens):
    run = fit(graphs.coloured_recipe(folder, loss="auc", walks=2), f"scale.micro_batch_tokens={tokens}")
    weights = {record["id"]: record["graph"]["sample_weight"] for record in graphs.coloured()}
    sides = {"odd": [], "even": []}
    for one in run.predictions():
        sides[one["target"]].append((np.log(one["prediction"] / (1 - one["prediction"])), weights[one["id"]]))
    pairs = [((1 - (p - n)) ** 2, v * w) for p, v in sides["odd"] for n, w in sides["even"]]
    losses, products = zip(*pairs, strict=True)
    assert run.result["after"]["loss"] == approx(np.average(losses, weights=products), rel=1e-4)


@pytest.mark.parametrize("task_ratio", [1, 0.5])
def test_a_split_of_one_class_has_no_auc_loss_to_choose_weights_by(folder, task_ratio):
    records = [one for one in graphs.coloured() if one["split"] == "train" or one["graph"]["kind"] == "odd"]
    file = graphs.write_lines(folder / "one-class.jsonl", records)
    recipe = graphs.recipe_on(folder, file, "node_link", labels="kind", loss="auc", task_ratio=task_ratio)
    assert fit(recipe).result["after"].keys() == {"accuracy", "roc_auc", "average_precision"}
    with pytest.raises(UserError, match="best_metric: these labels give no 'loss'"):
        fit(recipe, "train.best_metric=loss")
    unscored = [line for line in read_metrics(str(fit(recipe, "eval.generate=false").folder)) if "validation" in line]
    assert unscored and not any(map(curves, unscored))  # trackers take only numbers


def test_regression_is_scored_in_the_labels_units_and_missing_labels_weigh_nothing(folder):
    records = graphs.coloured()
    for record in records:
        record["graph"] |= {"y": [1000 + 50 * record["graph"]["reds"], record["graph"]["flag_b"]], "sample_weight": 1}
    file = graphs.write_lines(folder / "large-labels.jsonl", records)
    run = fit(graphs.recipe_on(folder, file, "node_link", objective="regression"))
    truth, guess = (np.array([one[key] for one in run.predictions()], float) for key in ("target", "prediction"))
    deviation = np.nanstd(np.array([record["graph"]["y"] for record in records[:18]], float), 0)
    assert np.isnan(truth).any() and 800 < guess[:, 0].mean() < 1400
    assert run.result["after"]["loss"] == approx(np.nanmean(((truth - guess) / deviation) ** 2), rel=1e-4)


@pytest.mark.parametrize("kind", ["ppa", "wikikg2"])
def test_ogb_links_train_and_are_ranked(folder, kind):
    options = {"frequency_weights": True, "negative_sampling": "local"} if kind == "wikikg2" else {"identity_block": 4}
    path = graphs.write_ogb_links(folder / f"ogbl_{kind}", kind)
    run = fit(graphs.recipe_on(folder, path, "ogb", graphs.SPLITS[:2], level="edge", **options))
    assert len(run.predictions()) == {"ppa": 12, "wikikg2": 48}[kind]
    assert 1 / 7 <= run.result["after"]["mrr"] <= 1 and run.result["after"]["hits_at_10"] == 1


@pytest.mark.parametrize("tuning", ["lora.rank=0 model.freeze_layers=1", "lora.rank=2"])
def test_fine_tuning_starts_from_pre_training_and_exports_what_it_trained(folder, pretrained, tuning, tmp_path):
    recipe = graphs.coloured_recipe(folder) | {"model": {"init_from": str(pretrained.folder)}}
    run, base = fit(recipe, *tuning.split()), pretrained.weights()
    saved = run.folder / run.result["weights"]
    assert (saved / "vocabulary.txt").read_text() == (pretrained.folder / "model/vocabulary.txt").read_text()
    assert raytune_vlm.export(run.folder, tmp_path / "plain") < 1e-5
    assert raytune_vlm.export(run.folder, tmp_path / "merged", merge=True) < 1e-4
    merged = tf.AutoModel.from_pretrained(tmp_path / "merged").state_dict()
    moved = {name for name in merged.keys() & base.keys() if not torch.equal(merged[name], base[name])}
    assert "layers.1.mlp.up_proj.weight" in moved and "heads.vocabulary.weight" not in merged
    assert (
        ("layers.0.mlp.up_proj.weight" in moved) == ("inputs.tokens.weight" not in moved) == (tuning == "lora.rank=2")
    )
    expected = approx([one["prediction"] for one in run.predictions()], abs=1e-5)
    for model in (trained_recipe(run.folder)[0], recipe | {"model": {"name": str(tmp_path / "merged")}}):
        assert [one["prediction"] for one in predicted(model, "data.train=[]")] == expected


def test_unlabelled_graphs_with_new_values_are_predicted_wherever_they_stand(usual, folder):
    records = graphs.coloured()[18:25][::-1]
    for record in records:
        del record["graph"]
    records[0]["nodes"][0]["colour"] = "a colour never seen"
    file = graphs.write_lines(folder / "new.jsonl", records)
    new = f"data.test=[{{path: {file}, format: node_link}}]"
    found = predicted(trained_recipe(usual.folder)[0], new, split="test", labelled=False)[::-1]
    known = [one["prediction"] for one in usual.predictions()]
    assert [one["prediction"] for one in found[:-1]] == approx(known[:-1], abs=1e-5)
    assert 0 < found[-1]["prediction"] < 1 and {one["target"] for one in found} == {None}
    assert raytune_vlm.predict(usual.folder, prompt=json.dumps(records[-1]))[0]["prediction"] == approx(
        known[0], abs=1e-5
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("lora.rank=4", "LoRA needs weights"),
        ("model.causal=false", "only with causal attention"),
        ("model.name=huge", "not one of the presets"),
        ("model.heads=3", "does not divide"),
        ("model.quantization=nf4", "not offered"),
        ("model.freeze_layers=3", "only 2 layers"),
        ("graph.placement=last", "needs tokens: flat"),
        ("graph.labels=three graph.loss=auc", "two classes"),
        ("train.best_metric=rmse", "give no 'rmse'"),
        ("model.init_from=BASE model.layer_scale=null graph.scope=64", "needs graph.scope: 32"),
        ("model.init_from=BASE model.layer_scale=null graph.type_slot=false", "needs graph.type_slot: True"),
        ("graph.type_slot=false graph.tokens=long graph.edge_attributes=[]", "rows would be empty"),
        ("model.init_from=BASE", "model.layer_scale: .* has 0"),
        ("model.init_from=BASE model.layer_scale=null graph.edge_attributes=[]", "g0 has 0 categorical edge"),
    ],
)
def test_what_cannot_work_is_refused(recipe, pretrained, change, message):
    with pytest.raises(UserError, match=message):
        ready_for(recipe, *change.replace("BASE", str(pretrained.folder)).split()).plan()
