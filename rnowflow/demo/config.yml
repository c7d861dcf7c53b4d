# The demo: name the destination in a travel note, and nothing else. Copy this folder to start a project.
# Half of the prompts leave open what is wanted, so that even a large model has to learn it from the reward.
project_name: demo
dataset_type: rl

data:
  batch_size: 4
  group_size: 8

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  tuning: lora
  qlora_rank: 16

algorithm:
  kl_penalty_coef: 0

rollout:
  max_tokens: 16
  reasoning_mode: least  # turns thinking off if the model allows it
  thinking_tokens: 2048  # added to max_tokens for a model that always thinks

trainer:
  num_epochs: 1
  learning_rate: 3e-4  # for LoRA; full tuning has a far lower default
