dataset_type: rl

data:
  batch_size: 4  # prompts per step
  group_size: 4  # rollouts per prompt

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct  # small enough for a CPU
  tuning: lora
  qlora_rank: 16

algorithm:
  kl_penalty_coef: 0

rollout:
  max_turns: 3
  max_tokens: 40  # per turn
  reasoning_mode: least  # turns thinking off if the model allows it
  thinking_tokens: 2048  # added to max_tokens for a model that always thinks
  max_tool_response: 256

sandbox:
  network: false
  warm: 4  # few idle sandboxes, since each browser takes memory
  max_boxes: 8

trainer:
  num_epochs: 1
  learning_rate: 3e-4  # for LoRA; full tuning has a far lower default
