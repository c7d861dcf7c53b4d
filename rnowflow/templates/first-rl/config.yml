dataset_type: rl

data:
  batch_size: 4  # prompts a step
  group_size: 8  # attempts at each

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct  # small enough for a CPU
  tuning: lora
  qlora_rank: 16

algorithm:
  kl_penalty_coef: 0

rollout:
  max_tokens: 16  # in one reply
  reasoning_mode: least  # a model that can stop thinking does
  thinking_tokens: 2048  # and one that can't gets these as well

trainer:
  num_epochs: 1
  learning_rate: 3e-4  # for LoRA; full tuning has a far lower default
