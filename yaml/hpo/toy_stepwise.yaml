# PYTHONPATH=. python federatedscope/hpo.py --cfg yaml/hpo/toy_stepwise.yaml
seed: 1
federate:
  client_num: 5
  total_round_num: 60  # the whole budget
data:
  type: toy
model:
  type: lr
  task: regression
hpo:
  scheduler: stepwise
  ss: yaml/hpo/space.yaml
