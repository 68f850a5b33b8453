# From a photograph of a receipt to JSON with SROIE's four fields. See docs/guides/image-to-json.md.
#   raytune-vlm train pipelines/receipts.yaml data.train.0.path=receipts.jsonl
task: chat
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {size: {longest_edge: 1536}} # in tiles of 512 pixels; small print is illegible in one
lora: {rank: 16, alpha: 32}
chat:
  # Every text is bounded, and is printable ASCII without a quotation mark or a backslash. So a character is at most
  # one token, and the longest answer fits in eval.max_new_tokens.
  json_schema:
    type: object
    properties:
      company: {$ref: "#/$defs/text", maxLength: 80}
      date: {$ref: "#/$defs/text", maxLength: 20}
      address: {$ref: "#/$defs/text", maxLength: 160}
      total: {$ref: "#/$defs/text", maxLength: 12}
    required: [company, date, address, total]
    additionalProperties: false
    $defs:
      text: {type: string, pattern: '^[ !#-\[\]-~]*$'}
data:
  train:
    # {"image": "img/007.jpg", "answer": {"company": "ABC TRADING", "date": "09/01/2019", "address": "...", "total": "31.00"}}
    - path: data/receipts.jsonl
      format: qa
      prompt: Give this receipt's company, date, address and total as JSON.
  validation_share: 0.2
train:
  epochs: 4
  global_batch_size: 4
  lr: 5e-4
  best_metric: field_f1
eval: {max_new_tokens: 336, every_epochs: 2}
