"""The FederatedScope back end. No other package of ours imports `federatedscope`."""
