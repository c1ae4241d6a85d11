"""Follows a page of the manual as a reader would, and compares what it shows with what is printed."""

import re
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from template import ROOT

# What differs from run to run, and what stands for it in the comparison.
VARYING = {
    r"\d+\.\d s\b": "N s",
    r'"polls":\d+': '"polls":N',
    r"heartbeats: \d+": "heartbeats: N",
    r"rejected \d+ calls": "rejected N calls",
    r"behind \d+ of": "behind N of",
    r"(?m)^[.S]{63}$": "A ROW OF TASKS",
    r"\d{4}-\d\d-\d\dT[\d:.]+Z": "A TIME",
}


@dataclass
class Step:
    """An `sh` block, and the `text` block right after it if there is one."""

    commands: str
    shown: str | None


def steps(page: str | Path) -> list[Step]:
    text = (ROOT / page).read_text()
    block = r"((?:(?!```).*\n)*)```\n"
    found = [
        Step(commands, shown or None) for commands, shown in re.findall(f"```sh\n{block}(?:\n```text\n{block})?", text)
    ]
    assert sum(step.shown is not None for step in found) == text.count("```text"), f"{page} shows output of no command"
    return found


def matches(shown: str, printed: str) -> bool:
    """A line of `...` stands for any number of lines. Within a line, `...` stands for any part of it."""
    for pattern, replacement in VARYING.items():
        shown, printed = re.sub(pattern, replacement, shown), re.sub(pattern, replacement, printed)
    expression = ""
    for line in shown.splitlines():
        expression += r"(?:.*\n)*?" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
    return re.fullmatch(expression, printed) is not None


class Reader:
    """One shell, which keeps its folder, variables and functions from step to step."""

    def __init__(self, environment: dict[str, str], start: Path, scratch: Path) -> None:
        self.environment, self.state = environment, scratch / "shell-state"
        self.state.write_text(f"cd '{start}'")
        # The pages put new projects beside the clone, where a test must not write.
        self.project = scratch / "quotes"

    def command_line(self, commands: str) -> list[str]:
        commands = commands.replace("../quotes", str(self.project))
        save = f"{{ export -p; declare -f; printf 'cd %q\\n' \"$PWD\"; }} > '{self.state}'"
        # A build gives way to the tests that run beside it.
        return ["nice", "bash", "-euc", f"source '{self.state}'\nset -ao pipefail\n{commands}\n{save}"]

    def run(self, commands: str) -> str:
        """Returns standard output and error together, as a terminal shows them."""
        both = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(self.command_line(commands), env=self.environment, text=True, timeout=2400, **both)
        assert done.returncode == 0, f"{commands}\n{done.stdout[-6000:]}"
        return done.stdout

    def follow(self, *steps: Step) -> None:
        for step in steps:
            self.repeat(step, seconds=0)

    def repeat(self, step: Step, seconds: float) -> None:
        """For a step whose output is right only after a while."""
        deadline = time.monotonic() + seconds
        while True:
            printed = self.run(step.commands)
            if step.shown is None or matches(step.shown, printed):
                return
            assert time.monotonic() < deadline, (
                f"{step.commands}\nThe page shows:\n{step.shown}\nIt printed:\n{printed}"
            )
            time.sleep(2)


def share_dependencies(project: Path) -> None:
    """With our versions, and the feature of Tokio that tests need, all Rust projects share one build of them."""
    shutil.copy(ROOT / "Cargo.lock", project)
    subprocess.run(
        ["cargo", "add", "--quiet", "--offline", "tokio", "--features", "test-util"], cwd=project, check=True
    )
