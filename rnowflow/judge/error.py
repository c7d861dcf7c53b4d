"""The one way in which a judgement fails."""


class JudgeError(Exception):
    """There is no verdict. Left uncaught, it leaves the episode out instead of scoring it 0."""
