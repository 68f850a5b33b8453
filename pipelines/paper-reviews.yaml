# Teaches a text model to review papers, with OpenReviewer's settings. Each review of a paper is one sample.
#   raytune-vlm train pipelines/paper-reviews.yaml data.train.0.path=papers.jsonl
task: chat
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # runs on a laptop; OpenReviewer tuned Vicuna-7B-v1.5-16k
lora: {rank: 8, alpha: 16, dropout: 0.05}
chat:
  # template: vicuna # for a Vicuna model, which ships none
  max_length: 6144 # a longer paper loses the end of its body, never a part of its review
  # max_prompt_length: 4096 # OpenReviewer's; without it, the paper takes what its review leaves
data:
  train:
    # A paper a line: Title, Keywords, Abstract, Text and Reviews. Or the folder of a raw OpenReview export.
    - {path: data/papers.jsonl, format: openreview}
  validation_share: 0.05 # of the papers, each with all its reviews
train:
  epochs: 1
  global_batch_size: 32 # a paper's reviews share a step, so the paper is computed once for them
  lr: 2e-5
  min_lr: 1e-6
  schedule: cosine
  warmup_steps: 100
  weight_decay: 0.1
  seed: 42
eval: {generate: false} # reviews are long and never match exactly, so score the loss alone
scale: {gradient_checkpointing: true}
