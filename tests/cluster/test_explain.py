import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support.request_logs import as_lines, in_system, log
from warmroute.cluster.cli import main

EXAMPLE = Path(__file__).parents[2] / "docs/examples/bicycle-shop.jsonl"


def run(*arguments, code=0):
    result = CliRunner().invoke(main, ["explain", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def test_the_example_from_standard_input_without_ray():
    script = (
        "import sys; from warmroute.cluster.cli import main;"
        "main(['explain', '--json', '-'], standalone_mode=False);"
        "assert not {'ray', 'aiohttp', 'tokenizers'} & set(sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], input=EXAMPLE.read_bytes())
    report = json.loads(output)
    assert [finding["cause"] for finding in report["findings"]] == ["tool_order", "timestamp"]
    assert report["cost_with_all_fixes"] < report["money"]["uncached_cost"] / 3


def test_what_the_output_cannot_encode_is_escaped():
    output = subprocess.check_output(
        [sys.executable, "-m", "warmroute.cluster", "explain", "-"],
        input=EXAMPLE.read_bytes().replace(b"The time is", "Année 时".encode()),
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert r"Année \u65f6 2026" in output.decode("cp1252")


def test_two_request_files_are_compared(tmp_path):
    rows = log("chat", in_system(lambda call: f"Run {call.new_uuid()}\n"), turns=1)
    for name, row in zip("ab", rows, strict=False):
        (tmp_path / name).write_text(json.dumps(row["body"], indent=2))
    output = run(tmp_path / "a", tmp_path / "b")
    assert "1. A UUID" in output
    assert rows[1]["body"]["messages"][0]["content"][:30] in output
    assert "The prompts are the same" in run(tmp_path / "a", tmp_path / "a")


def test_prompts_and_names_stay_text(tmp_path):
    trap = "[/bold][link=x]\x1b[2J\x9b\u202e:smile:"
    rows = log("chat", in_system(lambda call: f"{trap} {call.now:%X}\n"), model=trap)
    (path := tmp_path / "log").write_text(as_lines(rows))
    output = run(path)
    assert output.count(r"[/bold][link=x]\x1b[2J\x9b\u202e:smile:") == 4
    assert output.replace("\n", "").isprintable()


def test_prices_from_a_file_and_from_flags(tmp_path):
    (prices := tmp_path / "prices.yaml").write_bytes(
        b"\xef\xbb\xbfdefault: {input: 9}\r\nClaude-Sonnet-5-5:\r\n  Input: $4.00\r\n"
    )

    def cost(*flags):
        return json.loads(run(EXAMPLE, "--json", *flags))["money"]["uncached_cost"]

    assert cost("--prices", prices) == pytest.approx(2 * cost(), rel=1e-3)
    assert cost("--prices", prices, "--price", "input=1") == pytest.approx(cost() / 2, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("m:\n  input: 2,50", ":2: input must be a number"),
        ("m:\n  input: -1", ":2: input must be a number"),
        ("m:\n  inptu: 1", ":2: 'inptu' is not one of input"),
        ("input: 1", ":1: expected a model and its prices"),
        ("m: {input: 1}\nM: {input: 2}", ":2: 'M' has prices already"),
    ],
)
def test_a_bad_price_is_named_by_its_line(tmp_path, text, cause):
    (prices := tmp_path / "prices.yaml").write_text(text)
    assert cause in run(EXAMPLE, "--prices", prices, code=1)


def test_files_that_cannot_be_read_say_why(tmp_path):
    assert "No such file" in run(tmp_path / "absent", code=1)
    (path := tmp_path / "log").write_text(EXAMPLE.read_text()[:-9])
    assert "line 12" in run(path, code=1)
    assert "11 requests" in run(path, "--skip-bad-lines")
