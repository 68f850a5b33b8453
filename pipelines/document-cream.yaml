# Cream in two phases: it learns to read pages, and then to answer questions about them.
#   raytune-vlm train pipelines/document-cream.yaml \
#     data.train.0.path=pages data.train.1.path=forms data.validation.0.path=forms
task: document
model:
  name: facebook/bart-base # the auxiliary encoder and the decoder start from it; an mBART or a saved Cream also do
  vision: facebook/dinov2-small # or a CLIP
  max_patches: 1024 # of 14 by 14 pixels, in the page's own proportions
  max_text_tokens: 256 # a prompt and its answer
  parts: {vision: frozen} # so each page is encoded once, unless it is painted; with much data, let it train
document:
  contrastive: 0.5 # pulls each word towards the patch that it lies on
data:
  train:
    # <path>/<split>/image/01.png, and <path>/<split>/meta/01.json:
    # {"words": [{"text": "42", "bbox": [[10, 8], [40, 8], [40, 24], [10, 24]]}], "qa_pairs": [["Amount due?", "42"]]}
    - name: pages # these need only their words
      path: data/pages
      split: train
      format: cream
      tasks: {masked: 2, highlighted: 2, read: 1}
    - {name: forms, path: data/forms, split: train, format: cream, tasks: {qa: 9, question: 1}}
  validation:
    - {name: forms, path: data/forms, split: validation, format: cream}
train:
  global_batch_size: 16
  schedule: cosine
  weight_decay: 0.01
  best_metric: anls
  phases:
    - {sources: {pages: {weight: 3}, forms: {weight: 1}}, epochs: 3, lr: 1e-4}
    - {sources: [forms], epochs: 10, lr: 5e-5}
eval: {max_new_tokens: 64}
