# README.md says how to fetch GSM8K's rows, and where these values come from.
dataset_type: rl

data:
  batch_size: 64  # prompts per step
  group_size: 8  # rollouts per prompt
  eval_rows: 1319  # the whole test split

model:
  path: Qwen/Qwen3-8B
  tuning: lora
  qlora_rank: 32
  qlora_alpha: 32

algorithm:
  kl_penalty_coef: 0

reward:
  name: math

rollout:
  max_tokens: 1024  # per reply, thinking included

trainer:
  num_epochs: 1
  learning_rate: 8e-5  # for LoRA; full tuning has a far lower default
  eval_step: 20
