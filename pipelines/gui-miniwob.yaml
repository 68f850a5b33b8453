# Teaches a small model MiniWoB's tasks from episodes that a search found, and scores it in a live browser.
#   raytune-vlm collect pipelines/data/miniwob --episodes 50 --miniwob THE,TASKS,BELOW
#   raytune-vlm train pipelines/gui-miniwob.yaml
task: gui
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}
lora: {rank: 32, alpha: 64}
data:
  train:
    - {path: data/miniwob/metadata/steps-train.jsonl, format: miniwob}
    - {path: data/miniwob/metadata/elements-train.jsonl, format: showui} # on screenshots that the steps have too
  validation: [{path: data/miniwob/metadata/steps-validation.jsonl, format: miniwob}]
gui:
  image_position: first
  prompts: {navigation: "Task: {task}\n", locate: ["Click: "], point: ""} # a tuned model needs no action list
  history: {steps: 2}
  miniwob:
    tasks: [click-test, click-test-2, click-button, click-link, click-dialog, click-dialog-2, click-tab,
            click-collapsible, click-option, focus-text, focus-text-2, enter-text]
    episodes: 5 # of each, to choose the weights by. Report other seeds, with `evaluate --split live`
    steps: 4
train: {epochs: 5, global_batch_size: 16, lr: 1e-3, warmup_steps: 20, best_metric: success}
eval: {max_new_tokens: 40, before: false, every_epochs: 3, max_samples: 24}
