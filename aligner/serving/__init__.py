"""The reward and critic servers, their wire protocol and their clients."""
