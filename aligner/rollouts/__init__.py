"""The Rollout record, the buffer and the dumps."""
