# LoRA on a stock vision-language model, with each page's OCR text in the prompt. Start here.
#   raytune-vlm train pipelines/document-vlm.yaml data.train.0.path=train.json data.train.0.ocr=ocr
task: document
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false} # one tile is enough while the OCR carries the small print
lora: {rank: 8, alpha: 16}
document:
  inputs: both # `pixels` leaves the OCR out, and `ocr` the image
data:
  train:
    # [{"questionId": 1, "question": "Amount due?", "answers": ["42", "$42"], "image": "documents/a.png"}]
    # The folder `ocr` has documents/a.tsv, from: tesseract documents/a.png ocr/documents/a tsv
    - {path: data/train.json, format: docvqa, ocr: data/ocr}
  validation_share: 0.1 # of the pages, each with all its questions
train:
  epochs: 3
  global_batch_size: 16 # a page's image and text are computed once for all its questions in a step
  lr: 5e-4
eval: {max_new_tokens: 64}
