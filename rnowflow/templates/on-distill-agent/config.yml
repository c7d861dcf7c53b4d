dataset_type: distill

data:
  batch_size: 4  # prompts per step
  group_size: 2  # rollouts per prompt

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct  # small enough for a CPU
  tuning: lora
  qlora_rank: 16

rollout:
  max_turns: 3
  max_tokens: 40  # per turn
  reasoning_mode: least  # turns thinking off if the model allows it
  thinking_tokens: 2048  # added to max_tokens for a model that always thinks

teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
  agentic: true

trainer:
  num_epochs: 1
  learning_rate: 3e-4  # for LoRA; full tuning has a far lower default
