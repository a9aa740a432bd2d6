"""The FederatedScope back end. No other package of ours imports `federatedscope`."""

from fs_stepwise.plugin.compat import rebuild_messages

rebuild_messages()
