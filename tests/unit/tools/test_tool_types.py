"""The types that a tool's parameters may have."""

from tests.support.agents import results

TOOLS = """
    import dataclasses, datetime, enum, pathlib, pydantic, typing
    from rnow.core.llm_judge import llm_judge
    from rnow.core.reward import reward

    class Unit(enum.Enum):
        METRE = "m"

    class Size(typing.TypedDict, total=False):
        wide: int

    class Pair(typing.NamedTuple):
        left: int
        unit: Unit = Unit.METRE

    @dataclasses.dataclass
    class Node:
        at: "tuple[int, int]"
        next: "Optional[Node]" = None

    class Query(pydantic.BaseModel):
        words: tuple[str, ...]
        limit: int = 3

    @tool
    def show(
        bare: tuple = None, point: tuple[float, float] = None, mixed: typing.Tuple[str, int] = None,
        many: Optional[tuple[int, ...]] = None, tags: set[str] = None, unit: Union[Unit, int] = None,
        size: Size = None, pair: Pair = None, node: Node = None, day: datetime.date = None,
        path: pathlib.Path = None, spans: dict[str, tuple] = None, query: Query = None,
    ):
        return repr(next(value for value in locals().values() if value is not None))
"""
CASES = [
    ({"bare": [1, "a"]}, "(1, 'a')"),
    ({"point": "[1, 2]"}, "(1.0, 2.0)"),
    ({"point": [1]}, "Error: point must have 2 items, not 1"),
    ({"mixed": [1, "2"]}, "('1', 2)"),
    ({"many": [1, 2, 3]}, "(1, 2, 3)"),
    ({"tags": ["a", "a"]}, "{'a'}"),
    ({"unit": "M"}, "<Unit.METRE: 'm'>"),
    ({"unit": 3}, "3"),
    ({"size": {"wide": "2"}}, "{'wide': 2}"),
    ({"pair": {"left": 1}}, "Pair(left=1, unit=<Unit.METRE: 'm'>)"),
    ({"pair": {}}, "Error: the argument left is missing"),
    ({"node": {"at": [0, 1], "next": {"at": [2, 3]}}}, "Node(at=(0, 1), next=Node(at=(2, 3), next=None))"),
    ({"day": "2020-02-03"}, "datetime.date(2020, 2, 3)"),
    ({"day": "soon"}, "Error: the tool show failed: ValueError: Invalid isoformat string: 'soon'"),
    ({"path": "a/b"}, "PosixPath('a/b')"),
    ({"spans": {"a": [1, 2]}}, "{'a': (1, 2)}"),
    ({"query": {"words": ["a"]}}, "Query(words=('a',), limit=3)"),
]


def test_a_tool_receives_the_types_that_it_declares(play):
    (episode,) = play(TOOLS, [("show", arguments) for arguments, _ in CASES])
    assert results(episode) == [result for _, result in CASES]
    properties = play.requests[0].body["tools"][0]["function"]["parameters"]["properties"]
    assert properties["point"] == {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}


def test_a_measured_error_is_no_failure(play):
    tools = "@tool\ndef say(result: Any): return result"
    returned = ["Error rate: 0.2%", {"error": 0.02}, {"error": "no route"}]
    (episode,) = play(tools, [("say", {"result": result}) for result in returned])
    assert [call["outcome"] for call in episode["calls"]] == ["ok", "ok", "failed"]
