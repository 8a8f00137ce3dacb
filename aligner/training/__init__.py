"""The PPO loop and the updates of actor and critic."""
