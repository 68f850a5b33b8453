"""The command line: one function per verb."""

import gc
import os
import re
import sys
from typing import Annotated

import typer

import raytune_vlm as api
from raytune_vlm.errors import RunError, UserError
from raytune_vlm.lm.sampling import SamplingParams

app = typer.Typer(
    help="Fine-tune GUI agents, document readers, chat models and graph transformers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Recipe = Annotated[str, typer.Argument(help="A recipe's YAML file.")]
Run = Annotated[str, typer.Argument(help="A finished run's folder; or a recipe, for the untuned model.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Keys to change, such as train.lr=1e-4.")]
Model = Annotated[str, typer.Argument(help="A finished run's folder or an export; or a recipe, for the untuned model.")]
Temperature = Annotated[float, typer.Option(help="0 always takes the likeliest token.")]
TopP = Annotated[float, typer.Option(help="Draw from the likeliest tokens that make up this share.")]
Seed = Annotated[int, typer.Option(help="With the record, it decides every draw.")]
Stop = Annotated[list[str] | None, typer.Option(help="End an answer before this text; may be repeated.")]
MaxNewTokens = Annotated[int | None, typer.Option(help="Most tokens in an answer. Default: eval.max_new_tokens.")]
Replicas = Annotated[int, typer.Option(help="Copies of the served models, one a GPU.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Delete the run in the output folder, and start anew.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"raytune-vlm {api.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the release.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def _exit_unless_finished(result: dict) -> None:
    raise typer.Exit(0 if result["status"] == "finished" else 1)


@app.command()
def demo(
    overrides: Overrides = None,
    output: Annotated[str | None, typer.Option(help="Folder for data, recipe and run. Default: in runs/.")] = None,
    task: Annotated[str | None, typer.Option(help="chat (the default), gui, document or graph.")] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Try four learning rates; by default on graph.")] = False,
    objective: Annotated[str, typer.Option(help="sft, dpo (on chat) or grpo (on gui).")] = "sft",
) -> None:
    """Make a small data set, train a model on it, and show before and after."""
    _exit_unless_finished(api.demo(output, overrides or (), task=task, sweep=sweep, objective=objective))


@app.command()
def collect(
    output: Annotated[str, typer.Argument(help="A new or empty folder.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="Keys of --model's recipe to change.")] = None,
    html: Annotated[list[str] | None, typer.Option(help="A site's folder of pages; may be repeated.")] = None,
    unseen: Annotated[list[str] | None, typer.Option(help="Likewise, but kept for the test split.")] = None,
    miniwob: Annotated[list[str] | None, typer.Option(help="MiniWoB tasks, with commas; may be repeated.")] = None,
    hold_out: Annotated[float | None, typer.Option(help="Share of pages or seeds to validate. Default: 0.1.")] = None,
    zoom: Annotated[float | None, typer.Option(help="Image pixels to a page's. Default: 1; MiniWoB 3.")] = None,
    viewport: Annotated[str | None, typer.Option(help="A page's window. Default: 1280x720.")] = None,
    pages: Annotated[int | None, typer.Option(help="Most pages of a site. Default: all.")] = None,
    screens: Annotated[int | None, typer.Option(help="Most screenshots down a page. Default: 3.")] = None,
    phrases: Annotated[int | None, typer.Option(help="Bits of text to find on a training screen. Default: 0.")] = None,
    episodes: Annotated[int | None, typer.Option(help="Seeds of each task. Default: 100.")] = None,
    first_seed: Annotated[int | None, typer.Option(help="Default: 0.")] = None,
    steps: Annotated[int | None, typer.Option(help="Most steps in an episode. Default: 8.")] = None,
    attempts: Annotated[int | None, typer.Option(help="Most tries at a seed. Default: 20.")] = None,
    model: Annotated[str | None, typer.Option(help="A run or recipe that plays. Default: a search.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Of --model's answers. Default: 1.")] = None,
    workers: Annotated[int, typer.Option(help="Ray workers, each with its own browser.")] = 1,
) -> None:
    """Make GUI training data in a browser: elements of your pages, or successful MiniWoB episodes."""
    api.collect(
        output,
        html or (),
        unseen or (),
        [task.strip() for tasks in miniwob or () for task in tasks.split(",")],
        hold_out=hold_out,
        zoom=zoom,
        viewport=viewport,
        pages=pages,
        screens=screens,
        phrases=phrases,
        episodes=episodes,
        first_seed=first_seed,
        steps=steps,
        attempts=attempts,
        model=model,
        overrides=overrides or (),
        temperature=temperature,
        workers=workers,
    )


@app.command()
def check(recipe: Recipe, overrides: Overrides = None) -> None:
    """Check a recipe and its data, and size the run up, without loading weights."""
    api.check(recipe, overrides or ())


@app.command()
def preview(
    recipe: Recipe,
    overrides: Overrides = None,
    samples: Annotated[int, typer.Option(help="How many to show, up to 200.")] = 12,
    output: Annotated[str | None, typer.Option(help="The page. Default: preview.html in the run's folder.")] = None,
) -> None:
    """Write a page of samples as the model gets them, with their lengths and the rejects."""
    api.preview(recipe, overrides or (), samples=samples, output=output)


@app.command()
def prepare(recipe: Recipe, overrides: Overrides = None) -> None:
    """Build the shards and image features only."""
    api.prepare(recipe, overrides or ())


@app.command()
def train(recipe: Recipe, overrides: Overrides = None, overwrite: Overwrite = False) -> None:
    """Prepare what is missing, train and evaluate. Run again, it resumes; with more epochs, it goes on."""
    _exit_unless_finished(api.train(recipe, overrides or (), overwrite))


@app.command()
def tune(recipe: Recipe, overrides: Overrides = None, overwrite: Overwrite = False) -> None:
    """Sweep the recipe's `tune.space`. Run again, it resumes."""
    _exit_unless_finished(api.tune(recipe, overrides or (), overwrite))


@app.command()
def evaluate(
    run: Run,
    overrides: Overrides = None,
    split: Annotated[str, typer.Option(help="train, validation or test; or live, for episodes only.")] = "validation",
    output: Annotated[str | None, typer.Option(help="Also write the predictions to this JSONL file.")] = None,
    step: Annotated[int | None, typer.Option(help="Score this step's checkpoint, even of an unfinished run.")] = None,
) -> None:
    """Score a run's weights on a split."""
    api.evaluate(run, overrides or (), split=split, output=output, step=step)


@app.command()
def predict(
    run: Model,
    overrides: Overrides = None,
    prompt: Annotated[str | None, typer.Option(help="One prompt to answer, or to ask of each --input image.")] = None,
    image: Annotated[list[str] | None, typer.Option(help="An image for the prompt; may be repeated.")] = None,
    split: Annotated[str | None, typer.Option(help="Default: test if the recipe has it, else validation.")] = None,
    output: Annotated[str | None, typer.Option(help="A JSONL or Parquet file. Default: standard output.")] = None,
    input: Annotated[str | None, typer.Option(help="A file, folder or glob of records, images or PDFs.")] = None,
    format: Annotated[str | None, typer.Option(help="The --input's format. Default: the training data's.")] = None,
    each_page: Annotated[bool, typer.Option("--each-page", help="Ask --prompt of each page of a PDF apart.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Let --input replace another job's output.")] = False,
    submission: Annotated[str | None, typer.Option(help="A JSON file to write for the task's leaderboard.")] = None,
    temperature: Temperature = 0.0,
    top_p: TopP = 1.0,
    samples: Annotated[int, typer.Option("--samples", "-n", help="Answers to each prompt.")] = 1,
    seed: Seed = 0,
    stop: Stop = None,
    max_new_tokens: MaxNewTokens = None,
) -> None:
    """Predict for an --input of any size, a split or one prompt. Run again, an --input resumes."""
    sampling = SamplingParams(temperature, top_p, samples, seed, stop or (), max_new_tokens)
    api.predict(
        run,
        overrides or (),
        prompt,
        image or (),
        split,
        output,
        True,
        submission,
        sampling,
        input=input,
        format=format,
        each_page=each_page,
        overwrite=overwrite,
    )


@app.command()
def chat(
    run: Model,
    overrides: Overrides = None,
    system: Annotated[str | None, typer.Option(help="The system message. Default: the training source's.")] = None,
    image: Annotated[list[str] | None, typer.Option(help="An image for the first message; may be repeated.")] = None,
    tools: Annotated[str | None, typer.Option(help="A JSON file of tools. You type their results.")] = None,
    temperature: Temperature = 0.0,
    top_p: TopP = 1.0,
    seed: Seed = 0,
    stop: Stop = None,
    max_new_tokens: MaxNewTokens = None,
) -> None:
    """Hold a conversation with a model in the terminal."""
    sampling = SamplingParams(temperature, top_p, 1, seed, stop or (), max_new_tokens)
    api.chat(run, overrides or (), system, image or (), tools, sampling)


def _runs_and_overrides(words: list[str]) -> tuple[list[str], list[str]]:
    """A folder may have `=` in its name, so only a dotted key before it makes an override."""
    overrides = [word for word in words if re.match(r"[\w.]+=", word) and not os.path.isdir(word)]
    return [word for word in words if word not in overrides], overrides


@app.command()
def serve(
    runs: Annotated[list[str], typer.Argument(help="Runs, exports or recipes; then keys to change in them all.")],
    port: Annotated[int, typer.Option(help="The port to listen on.")] = 8000,
    host: Annotated[str, typer.Option(help="Any but loopback needs a key in RAYTUNE_VLM_API_KEY.")] = "127.0.0.1",
    replicas: Replicas = 1,
) -> None:
    """Answer OpenAI's API under /v1. A model's name is its folder's."""
    api.serve(*_runs_and_overrides(runs), port=port, host=host, replicas=replicas)


@app.command()
def export(
    run: Annotated[str, typer.Argument(help="A run's folder. An unfinished one gives its latest checkpoint.")],
    out: Annotated[str, typer.Argument(help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Fold the adapter into the base model.")] = False,
    register: Annotated[
        str | None, typer.Option(help="Also log it to MLflow, and register it under this name.")
    ] = None,
    step: Annotated[int | None, typer.Option(help="Take the checkpoint of this step.")] = None,
    dtype: Annotated[str | None, typer.Option(help="fp32, bf16 or fp16. Default: the base model's.")] = None,
    push: Annotated[
        str | None, typer.Option(help="Also upload it to this repository of the hub, as OWNER/NAME.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Let --push make, or write to, a public repository.")
    ] = False,
) -> None:
    """Write a folder that plain transformers and PEFT load, and check its logits."""
    api.export(run, out, merge=merge, register=register, step=step, dtype=dtype, push=push, public=public)


@app.command()
def cache(
    folder: Annotated[
        str | None, typer.Argument(help="A cache's folder, or a recipe or run that uses it. Default: your own.")
    ] = None,
    older_than: Annotated[str | None, typer.Option(help="Delete what has been unused this long, such as 30d.")] = None,
    max_size: Annotated[str | None, typer.Option(help="Delete the longest unused down to this, such as 50GB.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be left.")] = False,
) -> None:
    """List the shards and features in a cache, or prune them. Running jobs keep theirs."""
    api.cache(folder, older_than, max_size, dry_run)


@app.command()
def kuberay(
    recipe: Recipe,
    overrides: Overrides = None,
    image: Annotated[str | None, typer.Option(help="Built from cluster/Dockerfile. Default: raytune-vlm:gpu.")] = None,
    name: Annotated[str | None, typer.Option(help="The object's name. Default: the output folder's.")] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Print a RayService for the recipe's run, or for the URIs of runs.")
    ] = False,
    replicas: Replicas = 1,
    cpu_image: Annotated[str | None, typer.Option(help="The head's. Default: --image, tagged cpu for gpu.")] = None,
    namespace: Annotated[str | None, typer.Option(help="Default: the one that kubectl uses.")] = None,
    gpus_per_pod: Annotated[int | None, typer.Option(help="At most. Default: 8; with --serve, 1.")] = None,
    service_account: Annotated[str | None, typer.Option(help="For every pod.")] = None,
    node_selector: Annotated[
        list[str] | None, typer.Option(help="key=value, for the workers; may be repeated.")
    ] = None,
    toleration: Annotated[list[str] | None, typer.Option(help="key=value:effect, likewise.")] = None,
    pull_secret: Annotated[list[str] | None, typer.Option(help="A Secret for pulling images; may be repeated.")] = None,
    model_cache: Annotated[str | None, typer.Option(help="A ReadWriteMany claim that keeps downloaded models.")] = None,
    queue: Annotated[str | None, typer.Option(help="A LocalQueue of Kueue. The cluster then has a fixed size.")] = None,
    mlflow: Annotated[str | None, typer.Option(help="An MLflow server's address, as the head reaches it.")] = None,
    patch: Annotated[str | None, typer.Option(help="A YAML file to merge into the manifest.")] = None,
    check: Annotated[bool, typer.Option(help="Check the recipe against its model, and size the pods from it.")] = True,
) -> None:
    """Print a RayJob sized from the recipe. It sweeps if the recipe has a `tune.space`, and otherwise trains."""
    others, changes = _runs_and_overrides(overrides or []) if serve else ([], overrides or [])
    text = api.kuberay(
        [recipe, *others] if serve else recipe,
        changes,
        image,
        name,
        serve,
        replicas,
        cpu_image=cpu_image,
        namespace=namespace,
        gpus_per_pod=gpus_per_pod,
        service_account=service_account,
        node_selector=node_selector or (),
        tolerations=toleration or (),
        pull_secrets=pull_secret or (),
        model_cache=model_cache,
        queue=queue,
        mlflow=mlflow,
        patch=patch,
        check=check,
    )
    print(text, end="")


def main() -> None:
    gc.set_threshold(50_000)  # imports make a million objects and no garbage
    try:
        app()
    except (UserError, RunError, OSError) as error:
        from raytune_vlm.reporting.text import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    finally:
        gc.freeze()  # or Python would spend seconds on them as it exits
