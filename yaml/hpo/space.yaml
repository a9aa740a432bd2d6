train.optimizer.lr: {type: float, lower: 1.0e-4, upper: 1.0, log: true}
train.optimizer.weight_decay: {type: float, lower: 1.0e-5, upper: 0.1, log: true}
train.local_update_steps: {type: int, lower: 1, upper: 8}
