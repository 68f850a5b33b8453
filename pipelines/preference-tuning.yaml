# DPO on pairs of a better and a worse answer, with or without images. Point it at your data:
#   raytune-vlm train pipelines/preference-tuning.yaml data.train.0.path=pairs.jsonl data.train.0.images=images
task: chat
objective:
  name: dpo # simpo and orpo read the same pairs; see docs/reference/objectives.md
  beta: 0.1 # higher keeps the model closer to the one that it started from
  # sft_weight: 1 # also learn to write the chosen answers, where the model seldom does yet
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}
  # init_from: ../runs/visual-chat # start from a supervised run, which is then the reference
lora: {rank: 8, alpha: 16}
data:
  train:
    # {"image": "sign.jpg", "prompt": "What is on the sign?", "chosen": "Stop.", "rejected": "Yield."}
    - {path: data/pairs.jsonl, format: preference, images: data/images}
  validation_share: 0.1 # of the images, each with all its pairs
train:
  epochs: 2 # the reference scores each pair once, however many there are
  global_batch_size: 16 # pairs
  lr: 5e-5
eval: {max_new_tokens: 32} # reward accuracy can rise while the answers get worse, so read some
