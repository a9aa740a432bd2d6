# A small MLP on scikit-learn's handwritten digits. Needs no download, and takes seconds.
seed: 1
federate:
  method: stepwise
  total_round_num: 100
  client_num: 10
  sample_client_num: 10
  share_local_model: True
stepwise:
  policy: auto
  searcher: optuna
  space: default
  groups: auto
data:
  type: digits
  splits: [0.6, 0.2, 0.2]
  splitter: lda
  splitter_args: [{alpha: 0.5}]
model:
  type: mlp
  hidden: 64
  dropout: 0.0
# The values below hold for policy fixed, and for whatever the search space leaves out.
train:
  batch_or_epoch: epoch
  local_update_steps: 1
  optimizer:
    lr: 0.05
    weight_decay: 0.0
    momentum: 0.0
dataloader:
  batch_size: 32
criterion:
  type: CrossEntropyLoss
eval:
  freq: 1
  metrics: [acc]
  count_flops: False
