# Teaches a small model to click the links, buttons and fields of your own pages. It runs on a CPU.
#   raytune-vlm collect pipelines/data/pages --html SITE --html ANOTHER --unseen THIRD \
#     --viewport 384x288 --zoom 1.5 --phrases 32
#   raytune-vlm train pipelines/gui-pages.yaml
task: gui
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false} # one tile of 512 pixels, in which only a small window stays legible
lora: {rank: 32, alpha: 64}
data:
  train:
    - {path: data/pages/metadata/elements-train.jsonl, format: showui, repeat: 2}
    # A site's elements are mostly the same menu, which can be learnt by heart. Phrases of its text have to be found.
    - {path: data/pages/metadata/phrases-train.jsonl, format: showui}
  validation: [{path: data/pages/metadata/elements-validation.jsonl, format: showui}] # other pages of those sites
  test: [{path: data/pages/metadata/elements-test.jsonl, format: showui}] # the unseen sites
gui:
  image_position: first # so all of a screenshot's elements share its tokens
  prompts: {locate: ["Click: "], point: ""} # a tuned model needs no more, and each token is paid for in every sample
train: {epochs: 1, global_batch_size: 24, group_size: 12, lr: 1e-3, warmup_steps: 20}
eval: {max_new_tokens: 14}
