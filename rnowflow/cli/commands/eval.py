"""The `eval` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rnowflow.cli.commands.options import (
    ApiUrl,
    Context,
    Folder,
    Json,
    Model,
    Overrides,
    assignments,
)

app = typer.Typer()


@app.command("eval")
def evaluate(
    overrides: Overrides = None,
    folder: Folder = None,
    model: Model = None,
    api_url: ApiUrl = None,
    file: Annotated[Path | None, Option(help="Default: the held-out rows, or else the training rows.")] = None,
    eval_id: Annotated[str | None, Option(help="Repeat a saved eval, with its rows and settings.")] = None,
    most: Annotated[int | None, Option("-n", "--max-samples", min=1, help="Score only this many entries.")] = None,
    pass1: Annotated[bool | None, Option("--pass1/--no-pass1", help="Default: on.")] = None,
    pass4: Annotated[bool | None, Option("--pass4/--no-pass4")] = None,
    pass8: Annotated[bool | None, Option("--pass8/--no-pass8")] = None,
    other_ks: Annotated[list[int] | None, Option("-k", min=1, help="Any other k. It may be repeated.")] = None,
    rollouts: Annotated[
        int | None, Option("--num-rollouts", min=1, help="Episodes for each entry and temperature. Default: k.")
    ] = None,
    temperature: Annotated[
        float | None, Option("-t", "--temperature", min=0, help="For every k. 0 is greedy.")
    ] = None,
    pass1_temp: Annotated[float | None, Option(min=0, help="Default: 0.2.")] = None,
    pass4_temp: Annotated[float | None, Option(min=0, help="Default: 0.6.")] = None,
    pass8_temp: Annotated[float | None, Option(min=0, help="Default: 0.8.")] = None,
    threshold: Annotated[
        float | None, Option("--pass-threshold", help="What each deciding reward must reach. Default: 1.")
    ] = None,
    answer_pattern: Annotated[str | None, Option(help="A regex that finds the answer, for majority@k.")] = None,
    max_billing: Annotated[float | None, Option(min=0, help="Dollars, at runtime.price_per_hour.")] = None,
    reasoning_mode: str | None = None,
    max_turns: int | None = None,
    context: Context = None,
    termination_policy: str | None = None,
    max_tool_response: int | None = None,
    mcp_url: Annotated[list[str] | None, Option(help="It may be repeated.")] = None,
    as_json: Json = False,
) -> int:
    """Measure a model or a run: pass@k, majority@k and rewards, with confidence intervals."""
    from rnowflow.cli import scoring
    from rnowflow.config.overrides import quoted

    arguments = assignments(
        {
            "rollout.reasoning_mode": reasoning_mode,
            "rollout.max_turns": max_turns,
            "rollout.max_context_window": context,
            "rollout.termination_policy": termination_policy,
            "rollout.max_tool_response": max_tool_response,
        }
    )
    if mcp_url:  # `${NAME}` names a secret here, which Hydra must not resolve
        arguments.append(f"rollout.mcp_url=[{','.join(map(quoted, mcp_url))}]".replace("${", "\\${"))
    project, plan = scoring.load(folder, [*arguments, *(overrides or [])], model, api_url, file, eval_id)
    plan = scoring.amended(
        plan,
        dict.fromkeys(other_ks or (), True)
        | {k: on for k, on in {1: pass1, 4: pass4, 8: pass8}.items() if on is not None},
        {1: pass1_temp, 4: pass4_temp, 8: pass8_temp},
        temperature,
        samples=rollouts,
        threshold=threshold,
        answer_pattern=answer_pattern,
    )
    return scoring.evaluate_model(project, plan, most, max_billing, as_json)
