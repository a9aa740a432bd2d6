"""FedHPO-B: its tasks, its three modes, and leaderboards."""
