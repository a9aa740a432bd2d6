# PYTHONPATH=. python federatedscope/hpo.py --cfg yaml/hpo/toy_optuna.yaml
seed: 1
federate:
  client_num: 5
  total_round_num: 10  # for each trial
data:
  type: toy
model:
  type: lr
  task: regression
hpo:
  scheduler: optuna
  ss: yaml/hpo/space.yaml
  init_cand_num: 12  # trials
  metric: client_summarized_weighted_avg.val_avg_loss
eval:
  best_res_update_round_wise_key: val_avg_loss
