task: document
model:
  name: ./model
data:
  train:
  - path: questions.jsonl
    format: docvqa
  validation:
  - path: questions.jsonl
    format: docvqa
  cache: cache
eval:
  max_new_tokens: 4
output: run
