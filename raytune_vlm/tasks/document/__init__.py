"""The `document` task: pages with OCR, read by Cream or by a stock vision-language model."""
