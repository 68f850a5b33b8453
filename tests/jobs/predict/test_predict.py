"""`predict --input`: what it reads, what it writes, and how it resumes."""

import json
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
from PIL import Image
from typer.testing import CliRunner

from raytune_vlm import UserError, load_predictor, predict_input
from raytune_vlm.cli import app
from raytune_vlm.inference import Prompt, SamplingParams
from raytune_vlm.jobs.predict.parts import with_columns
from tests import graphs, gui_data, tiny, tiny_documents
from tests.graphs import write_lines
from tests.harness import assert_ends, command, fit, join_group, start_command, write_recipe
from tests.jobs.predict.conftest import Interrupted
from tests.services import wait_until

DRAWN = SamplingParams(temperature=1.0, n=2, seed=3)


def lines_of(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def chats(count):
    said = (" ".join(tiny.WORDS[(at + step * at // 7) % len(tiny.WORDS)] for step in range(3)) for at in range(count))
    return [
        {"id": at, "messages": [{"role": "user", "content": text}], "shop": f"s{at}"} for at, text in enumerate(said)
    ]


@pytest.fixture
def text(recipe_for, tmp_path):
    return recipe_for("llama"), write_lines(tmp_path / "in.jsonl", chats(10)), tmp_path / "out.jsonl"


@pytest.fixture
def scans(tmp_path):
    """Four images, a PDF of two pages and a file that is neither."""
    (folder := tmp_path / "scans/2024").mkdir(parents=True)
    for at in range(4):
        tiny.picture((folder if at == 3 else folder.parent) / f"{at}.PNG", at)
    first, second = (Image.new("RGB", (40, 30), colour) for colour in ("red", "blue"))
    first.save(folder.parent / "letter.pdf", save_all=True, append_images=[second])
    (folder.parent / "photo.heic").write_bytes(b"x")
    return folder.parent


@pytest.mark.ray
@pytest.mark.slow
def test_a_killed_command_ends_with_each_record_once(text, tmp_path):
    (recipe, file, _), output, records = text, tmp_path / "out.parquet", chats(1500)
    write_lines(file, [*records[:1200], {"messages": 7}, *records[1200:]])
    arguments = "predict", write_recipe(recipe, tmp_path / "r.yaml"), "--input", file, "--output", output
    process = start_command(*arguments, "--temperature", "1")
    wait_until(lambda: process.poll() is not None or list(tmp_path.glob("*.job/parts/*/*.json")), "a part")
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    assert_ends(family)
    assert not output.exists()
    said = command(*arguments, "--temperature", "1")
    assert "Resuming" in said and "record 1201" in said and "1,500 prediction(s)" in said
    found = pq.read_table(output).to_pylist()
    assert [{key: one[key] for key in records[0]} for one in found] == records
    expected = load_predictor(recipe).predict(records[::25], SamplingParams(temperature=1.0))
    assert [one["prediction"] for one in found[::25]] == [one.value for one in expected]
    assert sorted(one.name for one in tmp_path.glob("*.job/*")) == ["files.jsonl", "job.json", "rejects.jsonl"]


def test_answering_needs_no_reward_function(here, text):
    assert predict_input(*text, overrides=["objective={name: grpo, rewards: ['left_behind:pay']}"])["predictions"] == 10


def test_a_job_goes_on_from_its_parts_and_answers_as_the_predictor_does(here, text):
    (recipe, file, output), here.stop_after = text, 6
    with pytest.raises(Interrupted):
        predict_input(recipe, file, output, sampling=DRAWN)
    min(output.parent.glob("*.job/parts/*/*.json")).unlink()  # as if a slower actor had not finished the first
    counts = predict_input(recipe, file, output, sampling=DRAWN)
    assert here.answered == [0, 1, 2, 6, 7, 8, 9] and (counts["records"], counts["predictions"]) == (10, 10)
    expected = load_predictor(recipe).predict(chats(10), DRAWN)
    assert lines_of(output) == [
        one.line | record | {"file": str(file), "record": at}
        for at, (one, record) in enumerate(zip(expected, chats(10), strict=True), 1)
    ]
    here.stop_after = 0
    assert predict_input(recipe, file, output, sampling=DRAWN) == counts


def test_two_jobs_are_never_mixed(here, text, recipe_for):
    (recipe, file, output), here.stop_after = text, 6
    with pytest.raises(Interrupted):
        predict_input(recipe, file, output)
    for other, message in [
        ({"sampling": DRAWN}, "seed: was 0, now 3"),
        ({"overrides": ["input.system=Be brief."]}, "input.system: was None"),
        ({"overrides": ["eval.max_new_tokens=2"]}, "max_new_tokens: was 4, now 2"),
        ({"run": recipe_for("gpt2")}, "model: was"),
    ]:
        with pytest.raises(UserError, match=message):
            predict_input(**{"run": recipe, "input": file, "output": output} | other)
    write_lines(file, chats(10)[::-1])
    predict_input(recipe, file, output)
    assert [one["id"] for one in lines_of(output)] == here.answered == [*range(10)][::-1]
    write_lines(file, chats(2))
    with pytest.raises(UserError, match="an input that has changed"):
        predict_input(recipe, file, output)
    predict_input(recipe, file, output, sampling=DRAWN, overwrite=True)
    assert [len(one["samples"]) for one in lines_of(output)] == [2, 2]


def test_a_folder_is_asked_one_prompt_and_only_a_mended_part_is_asked_again(here, recipe, scans, capsys):
    output, whole = scans / "out.jsonl", (scans / "1.PNG").read_bytes()
    (scans / "1.PNG").write_bytes(whole[:40])
    with pytest.raises(UserError, match=r"(?s)1 of 5 records are unusable.*1\.PNG, record 2.*4 prediction"):
        predict_input(recipe, scans, output, prompt="what")
    (scans / "1.PNG").write_bytes(whole)
    predict_input(recipe, scans, output, prompt="what")
    names = ["0.PNG", "1.PNG", "2.PNG", "2024/3.PNG", "letter.pdf"]
    expected = load_predictor(recipe).predict([Prompt("what", [scans / name]) for name in names])
    assert here.answered == names[:3] and "photo.heic" in capsys.readouterr().err
    assert [(one["id"], one["file"], one["prediction"]) for one in lines_of(output)] == [
        (name, str(scans / name), one.value) for name, one in zip(names, expected, strict=True)
    ]
    tiny.picture(scans / "0.PNG", 9)
    with pytest.raises(UserError, match="an input that has changed"):
        predict_input(recipe, scans, output, prompt="what")
    predict_input(recipe, scans / "*.pdf", output, prompt="what", each_page=True, overwrite=True)
    assert [(one["id"], one["page"]) for one in lines_of(output)] == [(f"letter.pdf#page={n}", n) for n in (1, 2)]


def test_a_table_is_read_as_the_training_data_was(here, recipe, scans, tmp_path, capsys):
    source = {
        "format": "qa",
        "fields": {"question": "q"},
        "prompt": "the {{ q }}",
        "images": str(tmp_path / "old/scans"),
    }
    recipe["data"]["train"] = [source | {"path": str(tmp_path / "old/train.csv"), "split": "train"}]
    (file := tmp_path / "new.csv").write_text("\ufeffQ;Image;Context\r\ntop;0.PNG;It is red.\r\n;;\r\nred;2.PNG;\r\n")
    flags = "--input", str(file), "--output", str(output := tmp_path / "out.parquet")
    result = CliRunner().invoke(app, ["predict", write_recipe(recipe, tmp_path / "r.yaml"), *flags])
    assert result.exit_code == 0 and "the model is not shown `context`" in result.output
    asked = [Prompt("the top", [scans / "0.PNG"]), Prompt("the red", [scans / "2.PNG"])]
    first, second = (one.value for one in load_predictor(recipe).predict(asked))
    assert pq.read_table(output, columns=["id", "prediction", "q", "context"]).to_pydict() == {
        "id": ["new.csv:2", "new.csv:4"],
        "prediction": [first, second],
        "q": ["top", "red"],
        "context": ["It is red.", ""],
    }


def test_no_column_and_no_answer_is_lost_to_a_shared_name():
    line = {"id": "7", "prediction": "a", "target": None, "file": "in.csv"}
    columns = {"id": 7, "prediction": "old", "input_prediction": "older", "target": "b", "file": "x.doc"}
    moved = {"prediction": "a", "input_prediction_": "old", "sample_file": "in.csv"}
    assert with_columns(line, columns) == columns | moved


def test_what_cannot_work_is_refused_and_leaves_nothing(text, scans, tmp_path):
    recipe, file, output = text
    (tmp_path / "mine.jsonl").write_text("{}")
    (tmp_path / "empty.jsonl").touch()
    for change, message in [
        ({"format": "alpaca"}, "none of its first 10 record"),
        ({"input": tmp_path / "absent.jsonl"}, "no data at"),
        ({"input": tmp_path / "empty.jsonl"}, "has no records"),
        ({"input": scans / "2024"}, "with --prompt"),
        ({"input": tmp_path}, "would be read as a part of --input"),
        ({"prompt": "what"}, "there is none at"),
        ({"output": tmp_path / "out.csv"}, "ends in .jsonl or .parquet"),
        ({"output": tmp_path / "mine.jsonl"}, "exists already"),
        ({"overrides": ["input.feilds.a=b"]}, "did you mean 'fields'"),
    ]:
        with pytest.raises(UserError, match=message):
            predict_input(**{"run": recipe, "input": file, "output": output} | change)
    assert not list(tmp_path.glob("*.job")) and (tmp_path / "mine.jsonl").read_text() == "{}"


@pytest.mark.slow
def test_screens_and_pages_are_asked_a_page_at_a_time(here, recipe_for, home, scans, tmp_path):
    gui = recipe_for("qwen2vl") | {"task": "gui", "gui": {"prompts": gui_data.SHORT}}
    gui["data"] = {"train": [gui_data.write_showui(tmp_path / "gui", "train", 1)]}
    names = ["0.PNG", "1.PNG", "2.PNG", "2024/3.PNG", "letter.pdf#page=1", "letter.pdf#page=2"]
    cream = tiny_documents.recipe(home)
    for recipe in (gui, cream | {"document": {"inputs": "pixels"}}):
        predict_input(recipe, scans, output := tmp_path / f"{recipe['task']}.jsonl", prompt="top")
        expected = load_predictor(recipe).predict([Prompt("top", [scans / name]) for name in names])
        assert {one["id"]: one["prediction"] for one in lines_of(output)} == {
            name: one.value for name, one in zip(names, expected, strict=True)
        }
    (scans / "0.tsv").touch()
    counts = predict_input(cream, scans, tmp_path / "ocr.jsonl", ["data.max_rejected=1"], prompt="top")
    assert counts["predictions"] == 1 and "reads OCR" in lines_of(tmp_path / "ocr.jsonl.job/rejects.jsonl")[0]["reason"]


@pytest.mark.slow
def test_molecules_from_a_table_and_from_a_smiles_file(here, home, tmp_path):
    join_group(home)
    molecules = [{"smiles": "C" * (1 + at % 5) + "ON"[at % 2], "label": at % 2} for at in range(12)]
    source = write_lines(tmp_path / "train.jsonl", molecules)
    recipe = graphs.recipe_on(tmp_path, source, "smiles", splits=[])
    recipe["data"] |= {"train": [{"path": str(source), "format": "smiles"}]}
    run = fit(recipe, "train.max_steps=1", "eval.before=false").folder
    expected = [one.value for one in load_predictor(run).predict([Prompt("CCO"), Prompt("c1ccccc1")])]
    (tmp_path / "new.csv").write_text("Vendor,SMILES\nacme,CCO\nacme,C(\nother,c1ccccc1\n")
    (tmp_path / "new.smi").write_text("\ufeffSMILES Name\r\nCCO ethyl alcohol\r\nC(\r\n\r\nc1ccccc1\tbenzene\r\n")
    for kind, column, values in (("csv", "vendor", ["acme", "other"]), ("smi", "id", ["ethyl alcohol", "benzene"])):
        output = tmp_path / f"{kind}.parquet"
        assert predict_input(run, tmp_path / f"new.{kind}", output, ["data.max_rejected=0.5"])["rejected"] == 1
        found = pq.read_table(output).to_pydict()
        assert (found[column], found["smiles"]) == (values, ["CCO", "c1ccccc1"])
        assert found["prediction"] == pytest.approx(expected, abs=1e-5)
