task: my_package.task:LabelTask
model: {width: 16}
labelling: {labels: [en, de, fr]}
data:
  train: [{path: data/languages.csv, format: table}]
  validation_share: 0.25
train: {epochs: 10, global_batch_size: 12, lr: 0.1}
eval: {every_epochs: 5}
