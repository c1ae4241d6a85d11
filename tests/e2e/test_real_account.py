"""The trials that a user runs in a real account, here against ministack."""

import re
import subprocess
import sys

from ministack_stack import Ministack
from template import ROOT


def test_it_asks_first_tries_each_undocumented_fact_and_removes_its_stack(ministack: Ministack) -> None:
    def answer(text: str) -> str:
        command = [sys.executable, "-B", ROOT / "tests/aws/main.py", "--patience", "5"]
        done = subprocess.run(command, env=ministack.shell, input=text, capture_output=True, text=True, timeout=600)
        print(done.stdout, done.stderr)
        assert not done.stderr
        return done.stdout

    formation = ministack.connect("cloudformation")
    for refusal in ["n\n", ""]:
        assert re.search(r"4 activities.*costs under.*Nothing was created", answer(refusal), re.DOTALL)
    assert not formation.list_stacks()["StackSummaries"]

    results = dict(re.findall(r"^\| (\w+) \| (holds|differs|seen|not tried|error) \|", answer("Yes\r\n"), re.MULTILINE))
    facts = re.findall(
        r"^\| .+ \| ([DHRS?][^|]*) \| ?(?:`(\w+)`)? \|$", (ROOT / "docs/aws.md").read_text(), re.MULTILINE
    )
    assert len(facts) > 20
    assert all(trial for grade, trial in facts if re.search(r"\bR\b|\?", grade) or not grade.startswith("D"))
    assert results.keys() == {trial for _, trial in facts if trial}
    # ministack hands a task to a closed poll, and checks no size or signature. It has no prices and no redrive.
    expected = {
        "hang_up": "holds",
        "closed_task": "holds",
        "refusal_has_no_effect": "differs",
        "late_signature": "differs",
        "redrive": "differs",
    }
    assert expected.items() <= results.items()
    assert [trial for trial, result in results.items() if result == "error"] == ["prices"]
    assert [it["StackStatus"] for it in formation.list_stacks()["StackSummaries"]] == ["DELETE_COMPLETE"]
    assert not ministack.client.list_activities()["activities"]
