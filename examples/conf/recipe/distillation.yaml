# @package _global_
# On-policy distillation: a token's advantage is the teacher's log-prob minus the policy's. Lu and Thinking Machines
# Lab, "On-Policy Distillation", 2025, https://thinkingmachines.ai/blog/on-policy-distillation.
# Give the teacher as actor.model.ppo.reference.restore_from_path. The task's rewards are not used.

actor:
  environment: {use_rewards: false}
  remote_critic_rm:
    reward_model: {enabled: false}
  trainer:
    ppo:
      advantage_estimator: reinforce_plus_plus
      critic_warmup_steps: 0
      initial_policy_kl_penalty: 1.0
      use_absolute_kl: false
      discount_factor: 0.0
      normalize_advantages: false
      train_on_unfinished: true
  model:
    ppo:
      policy_loss: ppo
      ratio_eps: 0.2
      loss_aggregation: token_mean
