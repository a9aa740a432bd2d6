from fs_stepwise.optimisers.halving import halving as thaw
