"""Questions that no single run answers."""

from dataclasses import dataclass

from rnowflow.interfaces import Source

_HANDBOOK = "https://github.com/thinkwee/AgentsMeetRL/blob/HEAD/skills/agents-meet-rl/problems"


@dataclass(frozen=True)
class Topic:
    id: str
    summary: str
    keywords: str
    advice: tuple[str, ...]
    source: Source


TOPICS = (
    Topic(
        "choosing-an-algorithm",
        "Which algorithm to use.",
        "choose pick best method compare versus vs grpo ppo dapo gspo rloo reinforce sft distillation",
        (
            "With good replies to copy, use algo=sft. With a better model that you can run, use algo=distill.",
            "With a reward, start with algo=grpo, once `rnowflow check --rollouts` shows that attempts differ. If "
            "the model never succeeds, warm it up with SFT first.",
            "algo=dapo replaces groups that are all right or all wrong. If replies grow, try algo=dr_grpo.",
            "algo=ppo trains a critic too, at about three times the cost. It suits long episodes, or one "
            "attempt a prompt.",
        ),
        Source("AgentsMeetRL, on choosing an algorithm", f"{_HANDBOOK}/training/algorithm-choice.md"),
    ),
    Topic(
        "pass-at-k",
        "pass@k against pass@1.",
        "pass@4 pass@8 passk metric report diversity coverage narrower sharpen best majority",
        (
            "pass@1 is what one try gets, and pass@k what the best of k does. RL tends to turn the second into "
            "the first: pass@1 rises, while pass@k at a large k stays or falls.",
            "Before training, a pass@8 well above pass@1 is the room that RL has. At 0 it has none.",
            "Measure both, before and after: rnowflow eval --pass8 --num-rollouts 16",
        ),
        Source("Yue et al. 2025, Limit of RLVR", "https://github.com/LeapLabTHU/limit-of-RLVR"),
    ),
    Topic(
        "baselines",
        "What to compare a trained model with.",
        "baseline control fair real improvement gain spurious random untrained base",
        (
            "Score the untrained model on the same rows with the same limits, and use `rnowflow compare`.",
            "Give it a better prompt and more tokens too: the gain may be only a format or a length.",
            "Train a control with a random reward, or with the format's reward alone. What that gains is not due "
            "to your reward.",
        ),
        Source("Shao et al. 2025, Spurious Rewards", "https://github.com/ruixin31/Spurious_Rewards"),
    ),
    Topic(
        "ablations",
        "How to tell which change mattered.",
        "ablation experiment seeds variance significant error bars sweep hyperparameter reproduce",
        (
            "Change one thing at a time, with the same rows and number of episodes.",
            "Run each setting on three seeds or more, and report all: rnowflow -m seed=0,1,2 algo=grpo,dapo",
            "`rnowflow compare` allows for the choice of rows, but not for seeds: a difference smaller than that "
            "between two seeds is none.",
        ),
        Source("AgentsMeetRL, on ablations", f"{_HANDBOOK}/research-workflow/ablation-design.md"),
    ),
)
