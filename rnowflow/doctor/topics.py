"""Advice for `doctor --symptom` on general questions, which no single run answers."""

from dataclasses import dataclass

from rnowflow.interfaces import Source

_HANDBOOK = "https://github.com/thinkwee/AgentsMeetRL/blob/HEAD/skills/agents-meet-rl/problems"


@dataclass(frozen=True)
class Topic:
    """A general question and the advice on it. `keywords` are other words by which it can be found."""

    id: str
    summary: str
    keywords: str
    advice: tuple[str, ...]
    source: Source


TOPICS = (
    Topic(
        "choosing-an-algorithm",
        "Which algorithm should I use?",
        "choose pick best method compare versus vs grpo ppo dapo gspo rloo reinforce sft distillation",
        (
            "If you have good replies to imitate, use algo=sft. If you can run a better model, use algo=distill.",
            "If you have a reward, start with algo=grpo, once `rnowflow check --rollouts` shows that rewards "
            "differ within groups. If the model never succeeds, warm it up with SFT first.",
            "algo=dapo replaces groups that are all right or all wrong. If replies grow, try algo=dr_grpo.",
            "algo=ppo trains a critic too, at about three times the cost. It suits long episodes, or one "
            "episode per prompt.",
        ),
        Source("AgentsMeetRL, on choosing an algorithm", f"{_HANDBOOK}/training/algorithm-choice.md"),
    ),
    Topic(
        "pass-at-k",
        "How does pass@k differ from pass@1?",
        "pass@4 pass@8 passk metric report diversity coverage narrower sharpen best majority",
        (
            "pass@1 is the success rate of one attempt, and pass@k that of the best of k. RL tends to turn "
            "the second into the first: pass@1 rises, while pass@k at a large k stays or falls.",
            "Before training, the gap between pass@8 and pass@1 is what RL can gain. If pass@8 is 0, RL has "
            "nothing to learn from.",
            "Measure both, before and after: rnowflow eval --pass8 --num-rollouts 16",
        ),
        Source("Yue et al. 2025, Limit of RLVR", "https://github.com/LeapLabTHU/limit-of-RLVR"),
    ),
    Topic(
        "baselines",
        "What should a trained model be compared with?",
        "baseline control fair real improvement gain spurious random untrained base",
        (
            "Score the untrained model on the same rows with the same limits, and use `rnowflow compare`.",
            "Give it a better prompt and more tokens too: the gain may be only a format or a length.",
            "Train a control with a random reward, or with the format's reward alone. Whatever the control gains "
            "is not due to your reward.",
        ),
        Source("Shao et al. 2025, Spurious Rewards", "https://github.com/ruixin31/Spurious_Rewards"),
    ),
    Topic(
        "ablations",
        "How can I tell which change mattered?",
        "ablation experiment seeds variance significant error bars sweep hyperparameter reproduce",
        (
            "Change one thing at a time, with the same rows and number of episodes.",
            "Run each setting on three seeds or more, and report all: rnowflow -m seed=0,1,2 algo=grpo,dapo",
            "`rnowflow compare` allows for the choice of rows, but not for seeds: a difference smaller than that "
            "between two seeds means nothing.",
        ),
        Source("AgentsMeetRL, on ablations", f"{_HANDBOOK}/research-workflow/ablation-design.md"),
    ),
)
