"""`runtime=ray`: runs the learner's ranks, the samplers, the teachers and the rollout workers as Ray actors."""
